// What a C++ application does with rows of ids, through rnnx.hpp. embedded.py calls it.
#include <rnnx/rnnx.hpp>

struct Application {
  explicit Application(const char* bundle) : session(open(bundle)) {}

  static rnnx::Model open(const char* bundle) {
    rnnx::Options options;
    options.engine = "cpu";
    return rnnx::Model(bundle, options);
  }

  rnnx::Session session;
  rnnx::Outputs outputs;
  std::vector<int32_t> ids;
  std::vector<int64_t> offsets;
};

// A failure gives null, and rnnx_last_error has the reason.
extern "C" {

Application* start(const char* bundle) try { return new Application(bundle); } catch (...) {
  return nullptr;
}

const float* scores(Application* app, size_t count, const int32_t* const* rows,
                    const int64_t* lengths) try {
  app->ids.clear();
  app->offsets.assign(1, 0);
  for (size_t i = 0; i < count; ++i) {
    app->ids.insert(app->ids.end(), rows[i], rows[i] + lengths[i]);
    app->offsets.push_back(static_cast<int64_t>(app->ids.size()));
  }
  app->session.run(count, {{"ids", app->ids, app->offsets}}, app->outputs);
  return app->outputs["scores"].data<float>();
} catch (...) {
  return nullptr;
}

void stop(Application* app) { delete app; }
}
