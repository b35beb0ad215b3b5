#include "quantizer/calibration.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"

namespace tercel {
namespace {

int32_t longest_of(const std::vector<std::vector<int32_t>>& windows, const ModelSpec& model) {
  int64_t longest = 0;
  for (const auto& window : windows) {
    require(!window.empty() && std::ssize(window) <= model.positions,
            "a window of calibration has {} tokens, expected 1 to {}", window.size(), model.positions);
    for (const int32_t token : window)
      require(token >= 0 && token < model.vocabulary, "the calibration has token {}, which the model lacks",
              token);
    longest = std::max(longest, std::ssize(window));
  }
  return static_cast<int32_t>(longest);
}

}  // namespace

Calibration::Calibration(const Checkpoint& checkpoint, const ModelSpec& model,
                         const std::vector<std::vector<int32_t>>& windows, int threads,
                         std::function<void()> heartbeat)
    : checkpoint_(checkpoint),
      model_(model),
      heartbeat_(std::move(heartbeat)),
      longest_(longest_of(windows, model)),
      backend_(open_backend("cpu", {threads})),
      stream_(backend_->create_stream()),
      workspace_(backend_->allocate(backend_->workspace_bytes({longest_, model.widest_input()}))),
      products_(*backend_),
      transformer_(*backend_, model, DType::float32, longest_, longest_),
      positions_(longest_) {
  // The text's residual stream, and two copies of the largest matrix of moments.
  int64_t floats = 2 * model.widest_input() * model.widest_input();
  for (const auto& tokens : windows) floats += std::ssize(tokens) * model.width;
  require<OutOfMemory>(static_cast<size_t>(floats) * 4 <= backend_->free_memory(),
                       "out of memory: this calibration needs {}, and {} is free", format_bytes(floats * 4),
                       format_bytes(backend_->free_memory()));

  std::iota(positions_.begin(), positions_.end(), 0);
  const auto ends = ModelWeights::load_ends(*backend_, checkpoint, model, {});
  for (const auto& tokens : windows) {
    windows_.push_back(
        {static_cast<int32_t>(tokens.size()), std::vector<float>(tokens.size() * model.width)});
    transformer_.embed({*backend_, context(), {.tokens = tokens.data(), .positions = positions_.data()}},
                       ends, windows_.back().residual());
  }
}

void Calibration::run_layer(int64_t layer, const LayerWeights& weights, Window& window,
                            std::function<void(const Linear&)> observe) {
  heartbeat_();
  const Batch batch{.size = window.tokens,
                    .positions = positions_.data(),
                    .groups = {{{}, {1, {.max_length = window.tokens}}}}};
  const Context host = context();
  const Pass pass{.backend = *backend_, .context = host, .batch = batch, .observe = std::move(observe)};
  transformer_.begin(pass);
  transformer_.run_layer(pass, layer, weights, window.residual());
}

void Calibration::observe_normed(const Matrix& input, const Norm& norm, Compensator& compensator) {
  if (norm.kind == Norm::Kind::none) return compensator.observe(input);
  Window normed{static_cast<int32_t>(input.rows), std::vector<float>(input.rows * input.columns)};
  backend_->normalize(context(), {.input = input, .norm = norm, .output = normed.residual()});
  compensator.observe(normed.residual());
}

std::vector<Compensator> Calibration::observe(int64_t layer) {
  const auto loaded = ModelWeights::load_layer(*backend_, checkpoint_, model_, layer, {});
  std::vector<Compensator> seen;
  for (const ProjectionSpec* each : model_.layers[layer].projections())
    seen.emplace_back(products_, each->inputs);
  for (Window copy : windows_) {
    auto next = seen.begin();
    run_layer(layer, loaded.layers[0], copy,
              [&](const Linear& op) { observe_normed(op.input, op.norm, *next++); });
  }
  return seen;
}

void Calibration::advance(int64_t layer, const std::map<std::string, Int4Matrix>& matrices) {
  const auto loaded =
      ModelWeights::load_layer(*backend_, checkpoint_, model_, layer, {.replacements = &matrices});
  for (Window& window : windows_) run_layer(layer, loaded.layers[0], window);
}

Compensator Calibration::observe_head() {
  const auto ends = ModelWeights::load_ends(*backend_, checkpoint_, model_, {});
  Compensator seen(products_, model_.width);
  for (Window& window : windows_) observe_normed(window.residual(), ends.final_norm, seen);
  return seen;
}

}  // namespace tercel
