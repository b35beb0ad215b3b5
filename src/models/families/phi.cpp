// Phi-3 and Phi-4 are Llama with fused tensors, LongRoPE, and sometimes only part of each head rotated.
#include "models/families/llama.h"

namespace tercel::families {

void describe_phi3(const Settings& config, ModelSpec& model) {
  config["layer_types"].expect("null", "all of this family's layers are alike");
  describe_like_llama(
      config,
      {.positions = 4096,
       .epsilon = 1e-5,
       .rotary = {{.may_be_partial = true, .yarn_is_longrope = true, .trained_positions = 4096}},
       .window = read_window(config, 0)},
      model);
  for (size_t i = 0; LayerSpec & layer : model.layers) {
    layer.attention.qkv.parts = {{in_layer(i, "self_attn.qkv_proj"), layer.attention.qkv.outputs()}};
    layer.mlp.input.parts = {{in_layer(i++, "mlp.gate_up_proj"), layer.mlp.input.outputs()}};
  }
}

}  // namespace tercel::families
