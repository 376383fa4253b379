# The library, its headers, and files for find_package and pkg-config. The prefix may be moved.
if(SKBUILD)
  # A wheel holds no links, so it has the library under its soname alone.
  set(CMAKE_INSTALL_LIBDIR lib)
  set(namelink NAMELINK_SKIP)
  set(RNNX_PC_LIBRARY ":librnnx.so.1")
else()
  set(RNNX_PC_LIBRARY rnnx)
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(TARGETS rnnx EXPORT rnnx LIBRARY ${namelink} INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/rnnx)
install(EXPORT rnnx NAMESPACE rnnx:: FILE rnnxConfig.cmake DESTINATION ${package})
write_basic_package_version_file(rnnxConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/rnnxConfigVersion.cmake DESTINATION ${package})

file(RELATIVE_PATH RNNX_PC_INCLUDE ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/rnnx.pc.in rnnx.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/rnnx.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
