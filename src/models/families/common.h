// Helpers for reading the settings that several families share.
//
// A family reads its settings before it builds a layer, never within the layer's braces: if a read throws
// there, GCC 12 destroys the nested members that it has already built twice.
#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "models/families/table.h"

namespace tercel::families {

constexpr int32_t kMaxLayers = 1024;
constexpr int32_t kMaxHeads = 1024;
constexpr int32_t kMaxPositions = 1 << 24;

int32_t read_size(const Settings& value, std::optional<int64_t> fallback = {}, int32_t most = 1 << 22);
Activation read_activation(const Settings& value, std::string_view fallback);
/// A positive number that is `fallback` if the config does not mention it, and 0 if it is null.
float read_cap(const Settings& config, std::string_view key, double fallback);
/// The config's `sliding_window`, which is `fallback` if it is not mentioned, and 0 if it is null.
int32_t read_window(const Settings& config, int32_t fallback);

/// For the families whose head size is the width divided by the number of heads.
HeadShape read_even_heads(const Settings& width, const Settings& count);
float usual_scale(const HeadShape& heads);

/// Causal, over the last `length` tokens with the query's own, or over all if that is 0.
inline Window causal(int32_t length) { return {.left = length > 0 ? length - 1 : kUnbounded, .right = 0}; }

/// For the families with no window. transformers' cache obeys `sliding_window` in them too, while its masks
/// do not, so past that length there is no one right answer. `model.positions` must already be set.
void refuse_stray_window(const Settings& config, const ModelSpec& model);

/// Says of a layer, by its index, whether it has a sliding window.
using SlidingPattern = std::function<bool(int32_t layer)>;

/// Every layer slides but the last of each `period`.
inline SlidingPattern all_but_every(int32_t period) {
  return [period](int32_t layer) { return (layer + 1) % period != 0; };
}

/// Which layers slide: those that `layer_types` names, or without that key, those of the `pattern`.
std::vector<bool> read_sliding_layers(const Settings& config, int32_t layers, bool has_window,
                                      const SlidingPattern& pattern);

/// Gives full layers and sliding layers a rotary embedding each. The layers' windows must already be set.
void rotate_by_layer_type(const Settings& config, const RotaryKeys& full, const RotaryKeys& sliding,
                          ModelSpec& model);

/// Makes a text model the text half of a multimodal checkpoint, whose other parts are then never read.
void wrap_in_multimodal(const Settings& config, bool is_tied_by_default, ModelSpec& model);

}  // namespace tercel::families
