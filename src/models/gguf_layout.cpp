#include "models/gguf_layout.h"

#include <fmt/core.h>

#include "models/families/gguf.h"

namespace tercel {
namespace {

/// The converter adds any offset to a norm's weights.
void name_in_gguf(NormSpec& norm, const std::string& name) {
  if (norm) norm.name = name;
  norm.offset = 0;
}

/// `parts` serve if the projection has that many, and `whole` if it has one.
void name_in_gguf(ProjectionSpec& projection, const std::string& layer, const char* whole,
                  std::initializer_list<const char*> parts = {}) {
  for (size_t i = 0; i < projection.parts.size(); ++i)
    projection.parts[i].name = layer + (projection.parts.size() == 1 ? whole : parts.begin()[i]);
  projection.is_transposed = false;
}

void name_in_gguf(ExpertsSpec& experts, const std::string& layer) {
  experts.prefix = layer;
  experts.layouts = {{"ffn_gate_inp", {"exps.#.ffn_gate", "exps.#.ffn_up"}, "exps.#.ffn_down"},
                     {"ffn_gate_inp", {"exps.#.ffn_gate_up"}, "exps.#.ffn_down"}};
  if (!experts.choice_bias.empty()) experts.choice_bias = "exp_probs_b.bias";
}

void name_in_gguf(LayerSpec& layer, const std::string& name, const Tensors& tensors) {
  name_in_gguf(layer.attention_norms.input, name + "attn_norm");
  name_in_gguf(layer.attention.qkv, name, "attn_qkv", {"attn_q", "attn_k", "attn_v"});
  name_in_gguf(layer.attention.query_norm, name + "attn_q_norm");
  name_in_gguf(layer.attention.key_norm, name + "attn_k_norm");
  name_in_gguf(layer.attention.output, name, "attn_output");
  name_in_gguf(layer.attention_norms.output, name + "post_attention_norm");
  if (!layer.attention.sinks.empty()) layer.attention.sinks = name + "attn_sinks.weight";
  // Some architectures keep transformers' name for the norm before the MLP.
  const bool keeps_name = !layer.attention_norms.output && tensors.has(name + "post_attention_norm.weight");
  name_in_gguf(layer.mlp_norms.input, name + (keeps_name ? "post_attention_norm" : "ffn_norm"));
  name_in_gguf(layer.mlp_norms.output, name + "post_ffw_norm");
  if (layer.experts) name_in_gguf(*layer.experts, name);

  MlpSpec& mlp = layer.mlp;
  if (!mlp) return;
  name_in_gguf(mlp.input, name, "ffn_up", {"ffn_gate", "ffn_up"});
  name_in_gguf(mlp.output, name, "ffn_down");
  name_in_gguf(mlp.output_gate, name, "ffn_gate_inp");
  for (ProjectionSpec* projection : {&mlp.input, &mlp.output, &mlp.output_gate}) {
    for (ProjectionSpec::Part& part : projection->parts) part.name += layer.experts ? "_shexp" : "";
  }
  const auto type_of = [&](const ProjectionSpec::Part& part) {
    return tensors.at(part.name + ".weight").type;
  };
  mlp.has_separate_gate = type_of(mlp.input.parts.front()) != type_of(mlp.input.parts.back());
}

}  // namespace

void lay_out_as_gguf(ModelSpec& model, const Checkpoint& checkpoint) {
  model.naming = {"", "output"};
  model.token_embedding = "token_embd";
  if (!model.position_embedding.empty()) model.position_embedding = "position_embd";
  name_in_gguf(model.final_norm, "output_norm");
  for (size_t i = 0; LayerSpec & layer : model.layers)
    name_in_gguf(layer, fmt::format("blk.{}.", i++), checkpoint.tensors());
  model.has_interleaved_rotary = families::gguf_interleaves_rotary(checkpoint.gguf_architecture());
  model.spare_parts = {"rope_factors_long", "rope_factors_short",
                       "rope_freqs"};  // the config has their values
  for (int32_t i = 0; i < model.mtp_layers; ++i)
    model.spare_parts.push_back(fmt::format("blk.{}", model.layers.size() + i));
}

}  // namespace tercel
