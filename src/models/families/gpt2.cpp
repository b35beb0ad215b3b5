// GPT-2: learned positions, LayerNorm before each branch, and weights stored as [inputs, outputs].
#include <fmt/format.h>

#include <cmath>

#include "models/families/common.h"
#include "models/families/table.h"

namespace tercel::families {

void describe_gpt2(const Settings& config, Architecture& model) {
  config["add_cross_attention"].expect("false");
  // In transformers, the usual names of the sizes override GPT-2's own.
  describe_heads(config["hidden_size"] | config["n_embd"], config["num_attention_heads"] | config["n_head"],
                 model);
  const int32_t layers = read_size(config["num_hidden_layers"] | config["n_layer"], {}, kMaxLayers);
  model.mlp_width = read_size(config["n_inner"], int64_t{4} * model.width);
  model.positions = read_size(config["max_position_embeddings"] | config["n_positions"], 1024, kMaxPositions);
  refuse_stray_window(config, model);
  model.norm = Norm::Kind::layer;
  model.norm_epsilon = static_cast<float>(config["layer_norm_epsilon"].positive(1e-5));
  model.activation = read_activation(config["activation_function"], "gelu_new");

  model.prefix = "transformer.";
  model.transposed = true;
  model.token_embedding = "wte";
  model.position_embedding = "wpe";
  model.final_norm = "ln_f";
  model.head = config["tie_word_embeddings"].flag(true) ? "" : Architecture::kHead;
  model.classifier = {.output = "score"};
  model.spare_heads = {"multiple_choice_head", "qa_outputs", "v_head"};
  // Conversions from OpenAI's own files name the bare class, whose embedding is also its head.
  model.is_language_model |= model.saved_class == "GPT2Model";
  const double scale = config["scale_attn_weights"].flag(true) ? 1 / std::sqrt(model.heads.head_size) : 1;
  const bool scale_by_layer = config["scale_attn_by_inverse_layer_idx"].flag(false);
  for (int32_t i = 0; i < layers; ++i) {
    const std::string layer = fmt::format("h.{}.", i);
    model.layers.push_back({
        .attention_norm = layer + "ln_1",
        .qkv = {{{layer + "attn.c_attn", 3 * model.query_width()}}, model.width, true},
        .window = causal(0),
        .scale = static_cast<float>(scale_by_layer ? scale / (i + 1) : scale),
        .attention_output = {{{layer + "attn.c_proj", model.width}}, model.width, true},
        .mlp_norm = layer + "ln_2",
        .mlp_input = {{{layer + "mlp.c_fc", model.mlp_width}}, model.width, true},
        .mlp_output = {{{layer + "mlp.c_proj", model.width}}, model.mlp_width, true},
    });
  }
}

}  // namespace tercel::families
