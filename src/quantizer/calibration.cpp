#include "quantizer/calibration.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"

namespace tercel {
namespace {

int32_t longest_of(const std::vector<std::vector<int32_t>>& windows, const Architecture& model) {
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

Calibration::Calibration(const Checkpoint& checkpoint, const Architecture& model,
                         const std::vector<std::vector<int32_t>>& windows, int threads,
                         std::function<void()> heartbeat)
    : checkpoint_(checkpoint),
      model_(model),
      heartbeat_(std::move(heartbeat)),
      longest_(longest_of(windows, model)),
      backend_(open_backend("cpu", {threads})),
      products_(*backend_),
      runner_(*backend_, model, DType::float32, longest_, longest_),
      cache_(*backend_,
             CacheLayout({{model.heads.kv_heads, model.heads.head_size}}, DType::float32, longest_), 1),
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
    backend_->embed(context(), {.table = ends.token_embedding,
                                .tokens = tokens.data(),
                                .position_table = ends.position_embedding,
                                .positions = positions_.data(),
                                .output = windows_.back().residual()});
  }
}

Matrix Calibration::attend(int64_t layer, const LayerWeights& weights, Window& window) {
  heartbeat_();
  const int32_t page = 0;
  const Extents whole{.max_length = window.tokens};
  const Batch batch{.size = window.tokens,
                    .positions = positions_.data(),
                    .tables = {{.pages = &page, .slots = positions_.data(), .keys = {Extents{}, whole}}},
                    .groups = {{{}, {1, whole}}}};
  return runner_.attend(context(), model_.layers[layer], weights, window.residual(), batch, cache_, 0);
}

void Calibration::observe_normed(Window& window, const Norm& norm, Compensator& compensator) {
  Window normed = window;
  backend_->normalize(context(), {window.residual(), nullptr, norm, normed.residual()});
  compensator.observe(normed.residual());
}

std::vector<Compensator> Calibration::observe(int64_t layer) {
  const LayerArchitecture& form = model_.layers[layer];
  const auto loaded = ModelWeights::load_layer(*backend_, checkpoint_, model_, layer, {});
  const LayerWeights& weights = loaded.layers[0];
  std::vector<Compensator> seen;
  for (const ProjectionNames* names : form.projections()) seen.emplace_back(products_, names->inputs);
  for (const Window& window : windows_) {
    Window copy = window;
    observe_normed(copy, weights.attention_norm, seen[0]);
    seen[1].observe(attend(layer, weights, copy));
    observe_normed(copy, weights.mlp_norm, seen[2]);
    seen[3].observe(runner_.feed_forward(context(), form, weights, copy.residual()));
  }
  return seen;
}

void Calibration::advance(int64_t layer, const std::map<std::string, Int4Matrix>& matrices) {
  const auto loaded =
      ModelWeights::load_layer(*backend_, checkpoint_, model_, layer, {.replacements = &matrices});
  for (Window& window : windows_) {
    attend(layer, loaded.layers[0], window);
    runner_.feed_forward(context(), model_.layers[layer], loaded.layers[0], window.residual());
  }
}

Compensator Calibration::observe_head() {
  const auto ends = ModelWeights::load_ends(*backend_, checkpoint_, model_, {});
  Compensator seen(products_, model_.width);
  for (Window& window : windows_) observe_normed(window, ends.final_norm, seen);
  return seen;
}

}  // namespace tercel
