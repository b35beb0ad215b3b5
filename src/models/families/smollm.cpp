// SmolLM3 is Llama with no rotary embedding in every fourth layer (NoPE).
#include "models/families/llama.h"

namespace tercel::families {

void describe_smollm3(const Settings& config, ModelSpec& model) {
  // Despite its name, this list has a 1 for each layer that does rotate.
  const std::vector<Settings> listed = config["no_rope_layers"].items();
  if (config["no_rope_layers"] && std::ssize(listed) < read_size(config["num_hidden_layers"]))
    config["no_rope_layers"].refuse("one for each layer in num_hidden_layers");
  const int32_t period = read_size(config["no_rope_layer_interval"], 4);
  const auto is_unrotated = [&](int32_t layer) {
    return listed.empty() ? (layer + 1) % period == 0 : listed[layer].integer(0, 1) == 0;
  };

  LlamaVariant variant{.kv_heads = 4,
                       .positions = 32768,
                       .is_tied = true,
                       .rotary = {{.theta = 2e6}},
                       .window = config["use_sliding_window"].flag(false) ? read_window(config, 0) : 0,
                       .slides = is_unrotated};
  describe_like_llama(config, variant.read_biases(config, /*has_mlp_key=*/true), model);
  for (int32_t i = 0; LayerSpec & layer : model.layers) {
    if (is_unrotated(i++)) layer.attention.rotary.reset();
  }
}

}  // namespace tercel::families
