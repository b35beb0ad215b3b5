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
}

void name_in_gguf(LayerSpec& layer, const std::string& name) {
  name_in_gguf(layer.attention_norms.input, name + "attn_norm");
  name_in_gguf(layer.attention.qkv, name, "attn_qkv", {"attn_q", "attn_k", "attn_v"});
  name_in_gguf(layer.attention.query_norm, name + "attn_q_norm");
  name_in_gguf(layer.attention.key_norm, name + "attn_k_norm");
  name_in_gguf(layer.attention.output, name, "attn_output");
  name_in_gguf(layer.attention_norms.output, name + "post_attention_norm");
  name_in_gguf(layer.mlp_norms.input, name + "ffn_norm");
  name_in_gguf(layer.mlp.input, name, "ffn_up", {"ffn_gate", "ffn_up"});
  name_in_gguf(layer.mlp.output, name, "ffn_down");
  name_in_gguf(layer.mlp_norms.output, name + "post_ffw_norm");
}

}  // namespace

void lay_out_as_gguf(ModelSpec& model, const Checkpoint& checkpoint) {
  model.naming = {"", "output"};
  model.token_embedding = "token_embd";
  if (!model.position_embedding.empty()) model.position_embedding = "position_embd";
  name_in_gguf(model.final_norm, "output_norm");
  for (size_t i = 0; LayerSpec & layer : model.layers) {
    name_in_gguf(layer, fmt::format("blk.{}.", i++));
    const auto type_of = [&](const ProjectionSpec::Part& part) {
      return checkpoint.tensors().at(part.name + ".weight").type;
    };
    layer.mlp.has_separate_gate =
        type_of(layer.mlp.input.parts.front()) != type_of(layer.mlp.input.parts.back());
  }
  model.transposed = false;
  model.has_interleaved_rotary = families::gguf_interleaves_rotary(checkpoint.gguf_architecture());
  model.spare_parts = {"rope_factors_long", "rope_factors_short",
                       "rope_freqs"};  // the config has their values
}

}  // namespace tercel
