// Random networks, and a plain double-precision implementation of them that shares no code with
// rnnx.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstring>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "rnnx/rnnx.h"

namespace {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;
using Sequence = std::vector<Doubles>;

int passed = 0, failed = 0;
std::mt19937 random_bits(0);

void expect(bool ok, const std::string& what) {
  ++(ok ? passed : failed);
  if (!ok) std::printf("FAILED: %s (last error: %s)\n", what.c_str(), rnnx_last_error());
}

[[maybe_unused]] void expect_refusal(rnnx_status status, rnnx_status wanted, const char* cause) {
  expect(status == wanted && std::strstr(rnnx_last_error(), cause), cause);
}

Floats noise(size_t size, float scale) {
  Floats values(size);
  for (float& value : values) value = std::uniform_real_distribution(-scale, scale)(random_bits);
  return values;
}

struct Case {
  std::string cell, merge, head;
  size_t hidden, directions, layers, vocabulary, linear;
  bool append;
};

struct Network : Case {
  static constexpr size_t kInput = 7;

  explicit Network(const Case& shape) : Case(shape) {
    const size_t gates = hidden * (cell == "lstm" ? 4 : 3);
    description = R"({"input": "in", "output": "out", "attention_output": "alpha", )"
                  R"("input_size": 7, "head": ")" +
                  head + R"(", "layers": [)";
    for (size_t layer = 0; layer < layers; ++layer) {
      description += std::string(layer ? "," : "") + R"({"cell": ")" + cell + R"(", "merge": ")" +
                     merge + R"(", "hidden": )" + std::to_string(hidden) + R"(, "directions": )" +
                     std::to_string(directions) + "}";
      for (size_t d = 0; d < directions; ++d) {
        add(name(layer, d) + ".input", gates, width);
        add(name(layer, d) + ".recurrent", gates, hidden);
        weights[name(layer, d) + ".state"] = noise(hidden, 0.5f);
      }
      width = merge == "sum" ? hidden : hidden * directions;
    }
    description += append ? R"(], "append_input": true)" : "]";
    add("attention", 1, width);
    if (append) width += kInput;
    if (linear) {
      add("linear", linear, width);
      width = linear;
      description += R"(, "linear": )" + std::to_string(linear);
    }
    if (vocabulary) {
      weights["embedding"] = noise(vocabulary * kInput, 1);
      description += R"(, "vocabulary": )" + std::to_string(vocabulary);
    }
    description += "}";
  }

  static std::string name(size_t layer, size_t backward) {
    return "layers." + std::to_string(layer) + (backward ? ".backward" : ".forward");
  }

  void add(const std::string& prefix, size_t outputs, size_t inputs) {
    weights[prefix + ".weight"] = noise(outputs * inputs, 2 / std::sqrt(float(inputs)));
    weights[prefix + ".bias"] = noise(outputs, 0.5f);
  }

  rnnx_status create(rnnx_options options, rnnx_model** model, const char* precision = nullptr) {
    std::vector<rnnx_input> tensors;
    for (auto& [key, w] : weights) {
      tensors.push_back({key.c_str(), RNNX_FLOAT32, w.data(), int64_t(w.size()), nullptr});
    }
    options.struct_size = sizeof options;
    return rnnx_model_create(description.c_str(), precision, tensors.data(), tensors.size(),
                             &options, model);
  }

  Doubles affine(const std::string& prefix, const Doubles& x) const {
    const Floats &weight = weights.at(prefix + ".weight"), &bias = weights.at(prefix + ".bias");
    Doubles y(bias.begin(), bias.end());
    for (size_t i = 0; i < y.size(); ++i) {
      for (size_t k = 0; k < x.size(); ++k) y[i] += weight[i * x.size() + k] * x[k];
    }
    return y;
  }

  void join(Doubles& to, const Doubles& h) const {
    if (to.empty() || merge == "concat") return void(to.insert(to.end(), h.begin(), h.end()));
    for (size_t j = 0; j < hidden; ++j) to[j] += h[j];
  }

  void step(const std::string& prefix, const Doubles& input, Doubles& h, Doubles& c) const {
    const Doubles x = affine(prefix + ".input", input), u = affine(prefix + ".recurrent", h);
    for (size_t j = 0, n = hidden; j < n; ++j) {
      const auto gate = [&](size_t g) { return 1 / (1 + std::exp(-x[g * n + j] - u[g * n + j])); };
      if (cell == "lstm") {
        c[j] = gate(1) * c[j] + gate(0) * std::tanh(x[2 * n + j] + u[2 * n + j]);
        h[j] = gate(3) * std::tanh(c[j]);
      } else {
        h[j] = gate(1) * h[j] + (1 - gate(1)) * std::tanh(x[2 * n + j] + gate(0) * u[2 * n + j]);
      }
    }
  }

  Doubles attend(const Sequence& states, Doubles& alpha) const {
    Doubles pooled(states[0].size()), odds;
    double total = 0;
    for (Doubles state : states) {
      for (double& value : state) value = std::tanh(value);
      total += odds.emplace_back(std::exp(affine("attention", state)[0]));
    }
    for (size_t t = 0; t < states.size(); ++t) {
      alpha.push_back(odds[t] / total);
      for (size_t j = 0; j < pooled.size(); ++j) pooled[j] += alpha.back() * states[t][j];
    }
    for (double& value : pooled) value = std::tanh(value);
    return pooled;
  }

  // Appends one row's results.
  void reference(const Sequence& input, Doubles& out, Doubles& alpha) const {
    Sequence states = input;
    Doubles last;
    for (size_t layer = 0; layer < layers; ++layer) {
      Sequence above(states.size());
      last.clear();
      for (size_t d = 0; d < directions; ++d) {
        const Floats& first = weights.at(name(layer, d) + ".state");
        Doubles h(first.begin(), first.end()), c(hidden);
        for (size_t i = 0; i < states.size(); ++i) {
          const size_t t = d ? states.size() - 1 - i : i;
          step(name(layer, d), states[t], h, c);
          join(above[t], h);
        }
        join(last, h);
      }
      states = above;
    }
    if (head != "steps") states = {head == "final" ? last : attend(states, alpha)};
    for (size_t t = 0; t < states.size(); ++t) {
      if (append) states[t].insert(states[t].end(), input[t].begin(), input[t].end());
      if (linear) states[t] = affine("linear", states[t]);
      out.insert(out.end(), states[t].begin(), states[t].end());
    }
  }

  std::string description;
  std::map<std::string, Floats> weights;
  size_t width = kInput;
};

// Random rows and their reference results.
struct Rows {
  Rows(const Network& network, size_t count, size_t longest = 110) {
    for (size_t row = 0; row < count; ++row) {
      Sequence input;
      for (size_t t = 0, length = row == 3 ? longest : 1 + random_bits() % 9; t < length; ++t) {
        Floats step = noise(Network::kInput, 1);
        if (network.vocabulary) {
          ids.push_back(int32_t(random_bits() % network.vocabulary));
          const float* vector = &network.weights.at("embedding")[ids.back() * Network::kInput];
          step.assign(vector, vector + Network::kInput);
        }
        x.insert(x.end(), step.begin(), step.end());
        input.emplace_back(step.begin(), step.end());
      }
      offsets.push_back(offsets.back() + int64_t(input.size()));
      network.reference(input, out, alpha);
    }
  }

  rnnx_input input() {
    if (ids.empty()) return {"in", RNNX_FLOAT32, x.data(), int64_t(x.size()), offsets.data()};
    return {"in", RNNX_INT32, ids.data(), int64_t(ids.size()), offsets.data()};
  }

  bool run_matches(const rnnx_model* model, double tolerance = 1e-5) {
    Floats got(out.size()), got_alpha(alpha.size());
    std::vector<int64_t> got_offsets(offsets.size());
    const rnnx_input in = input();
    const rnnx_output outputs[] = {
        {"out", RNNX_FLOAT32, got.data(), int64_t(got.size()), nullptr},
        {"alpha", RNNX_FLOAT32, got_alpha.data(), int64_t(alpha.size()), got_offsets.data()}};
    rnnx_session* session = nullptr;
    bool ok = !rnnx_session_create(model, &session) &&
              !rnnx_session_run(session, int64_t(offsets.size() - 1), &in, 1, outputs,
                                alpha.empty() ? 1 : 2);
    rnnx_session_free(session);
    for (size_t i = 0; i < out.size(); ++i) ok &= std::abs(got[i] - out[i]) <= tolerance;
    for (size_t i = 0; i < alpha.size(); ++i) ok &= std::abs(got_alpha[i] - alpha[i]) <= tolerance;
    return ok && (alpha.empty() || got_offsets == offsets);
  }

  std::vector<int64_t> offsets{0};
  std::vector<int32_t> ids;
  Floats x;
  Doubles out, alpha;
};

}  // namespace
