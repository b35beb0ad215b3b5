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
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    auto& namings = replace_mlp(model, layer, routing, read_size(config["intermediate_size"])).namings;
    namings.insert(namings.begin(),
                   {"block_sparse_moe.gate", "block_sparse_moe.experts", {"w1", "w3"}, "w2"});
  }
}

}  // namespace tercel::families
