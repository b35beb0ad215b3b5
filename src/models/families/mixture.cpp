#include "models/families/mixture.h"

#include <algorithm>

namespace tercel::families {

Routing read_routing(const Settings& config, const Settings& count, int32_t usual_count,
                     int32_t usual_chosen) {
  const int32_t experts = read_size(count, usual_count, Routing::kMostExperts);
  const int32_t most = std::min(experts, Routing::kMostChosen);
  const auto chosen = usual_chosen <= most ? std::optional(usual_chosen) : std::nullopt;
  if (experts < config["num_experts_per_tok"].integer(1, Routing::kMostChosen, chosen))
    count.refuse("at least num_experts_per_tok");
  return {experts, read_size(config["num_experts_per_tok"], chosen)};
}

ExpertsSpec& replace_mlp(ModelSpec& model, size_t layer, const Routing& routing, int32_t hidden) {
  LayerSpec& spec = model.layers[layer];
  return spec.experts.emplace(ExpertsSpec{
      .routing = routing,
      .gating = {std::exchange(spec.mlp, {}).activation},
      .width = model.width,
      .hidden = hidden,
      .prefix = in_layer(layer, ""),
      .layouts = {
          {"mlp.gate", {"mlp.experts.#.gate_proj", "mlp.experts.#.up_proj"}, "mlp.experts.#.down_proj"},
          {"mlp.gate", {"mlp.experts.#.gate_up_proj"}, "mlp.experts.#.down_proj"}}});
}

MlpSpec& add_shared_expert(ModelSpec& model, size_t layer, const std::string& name, int64_t hidden) {
  LayerSpec& spec = model.layers[layer];
  return spec.mlp = gated_mlp(in_layer(layer, name + "."), model.width, hidden,
                              spec.experts.value().gating.activation);
}

}  // namespace tercel::families
