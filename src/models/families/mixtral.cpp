// Mixtral is Mistral with experts in every layer, whose weights are a softmax over the chosen ones.
#include "models/families/mixture.h"

namespace tercel::families {

void describe_mixtral(const Settings& config, ModelSpec& model) {
  config["layer_types"].expect("null", "all of this family's layers are alike");
  describe_like_llama(config,
                      {.kv_heads = 8,
                       .positions = 131072,
                       .epsilon = 1e-5,
                       .rotary = {{.theta = 1e6}},
                       .window = read_window(config, 0)},
                      model);
  Routing routing = read_routing(config, config["num_experts"] | config["num_local_experts"], 8, 2);
  routing.normalizes = true;
  const std::string experts = "block_sparse_moe.experts.#.";
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    auto& layouts = replace_mlp(model, layer, routing, read_size(config["intermediate_size"])).layouts;
    layouts.insert(layouts.begin(),
                   {"block_sparse_moe.gate", {experts + "w1", experts + "w3"}, experts + "w2"});
  }
}

}  // namespace tercel::families
