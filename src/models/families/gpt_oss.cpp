// gpt-oss has attention sinks, a short window in every other layer, and biases everywhere. Its experts clamp
// their gates, and are weighed by a softmax over the chosen ones.
#include "models/families/mixture.h"

namespace tercel::families {

void describe_gpt_oss(const Settings& config, ModelSpec& model) {
  if (rope_parameters_of(config).is_empty())
    config["rope_parameters"].refuse("the model's RoPE settings, here or in rope_scaling");
  config["hidden_act"].expect("silu", "transformers would ignore it");
  const bool has_bias = config["attention_bias"].flag(true);
  describe_like_llama(config,
                      {.kv_heads = 8,
                       .head_size = 64,
                       .positions = 131072,
                       .epsilon = 1e-5,
                       .rotary = {{.theta = 150000}},
                       .qkv_bias = has_bias,
                       .output_bias = has_bias,
                       .window = read_window(config, 128),
                       .slides = all_but_every(2)},
                      model);
  model.overflows_float16 = true;

  Routing routing = read_routing(config, config["num_experts"] | config["num_local_experts"], 128, 4);
  routing.normalizes = true;
  const Gating gating{.limit = static_cast<float>(config["swiglu_limit"].positive(7)),
                      .sharpness = static_cast<float>(config["swiglu_alpha"].positive(1.702))};
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    model.layers[layer].attention.sinks = in_layer(layer, "self_attn.sinks");
    ExpertsSpec& experts = replace_mlp(model, layer, routing, read_size(config["intermediate_size"]));
    experts.gating = gating;
    experts.has_bias = true;
    // transformers' layout, and then the linear layers into which GPTQModel and AutoRound split it.
    experts.layouts = {
        {"mlp.router",
         {"mlp.experts.#.gate_up_proj"},
         "mlp.experts.#.down_proj",
         /*is_interleaved=*/true,
         /*is_transposed=*/true},
        {"mlp.router", {"mlp.experts.gate_up.#"}, "mlp.experts.down.#", true},
        {"mlp.router.router", {"mlp.experts.gate_up_projs.#"}, "mlp.experts.down_projs.#", true}};
  }
}

}  // namespace tercel::families
