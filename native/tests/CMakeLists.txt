foreach(name bundle cpu cuda soak)
  add_executable(${name}_test ${name}_test.cpp)
  target_link_libraries(${name}_test PRIVATE rnnx Threads::Threads ${CMAKE_DL_LIBS})
endforeach()
target_sources(bundle_test PRIVATE ../bundle/sha256.cpp)
target_include_directories(bundle_test PRIVATE ..)

add_executable(worker_test worker_test.cpp ../cpu/worker.cpp)
target_include_directories(worker_test PRIVATE ..)
target_link_libraries(worker_test PRIVATE Threads::Threads)

# The library hides the operator's classes, so this test is made of its object files.
get_target_property(kernel_objects rnnx SOURCES)
list(FILTER kernel_objects INCLUDE REGEX TARGET_OBJECTS)
add_executable(operator_test operator_test.cpp $<TARGET_OBJECTS:rnnx> ${kernel_objects})
target_include_directories(operator_test PRIVATE .. ../include)
target_link_libraries(operator_test PRIVATE $<TARGET_PROPERTY:rnnx,LINK_LIBRARIES>)
