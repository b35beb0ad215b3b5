// Llama: rotary positions, RMSNorm before each branch, grouped-query attention and a gated MLP.
#include "models/families/llama.h"

#include <fmt/format.h>

#include <cmath>

#include "models/families/table.h"

namespace tercel::families {
namespace {

std::vector<Window> read_windows(const Settings& config, const LlamaVariant& variant) {
  const int32_t layers = read_size(config["num_hidden_layers"], {}, kMaxLayers);
  const std::vector<Settings> types = config["layer_types"].items();
  if (config["layer_types"] && std::ssize(types) != layers)
    config["layer_types"].refuse("one for each layer in num_hidden_layers");
  std::vector<Window> windows;
  for (int32_t i = 0; i < layers; ++i) {
    const bool slides = types.empty() ? i >= variant.first_sliding : types[i].text() == "sliding_attention";
    if (!types.empty() && (slides ? variant.window == 0 : types[i].text() != "full_attention"))
      types[i].refuse("full_attention, or sliding_attention in a model that uses its sliding_window");
    windows.push_back(causal(slides ? variant.window : 0));
  }
  return windows;
}

}  // namespace

void describe_like_llama(const Settings& config, const LlamaVariant& variant, Architecture& model) {
  const int32_t heads = read_size(config["num_attention_heads"], {}, kMaxHeads);
  const int32_t kv_heads = config.has("num_key_value_heads") ? heads : variant.kv_heads.value_or(heads);
  model.width = read_size(config["hidden_size"]);
  model.mlp_width = read_size(config["intermediate_size"]);
  model.heads = {heads, read_size(config["num_key_value_heads"], kv_heads, kMaxHeads),
                 read_size(config["head_dim"], variant.head_size.value_or(model.width / heads))};
  const int32_t positions = read_size(config["max_position_embeddings"], variant.positions, kMaxPositions);
  // A larger head is refused later, and must not cost time first.
  model.rotary =
      RotaryFrequencies::read(config, std::min(model.heads.head_size, Attention::kMaxHeadSize), positions);
  model.positions =
      static_cast<int32_t>(std::clamp<int64_t>(model.rotary.positions, positions, kMaxPositions));
  model.norm_epsilon = static_cast<float>(config["rms_norm_eps"].positive(1e-6));
  model.activation = read_activation(config["hidden_act"], "silu");

  model.prefix = "model.";
  model.token_embedding = "embed_tokens";
  model.final_norm = "norm";
  model.head = config["tie_word_embeddings"].flag(false) ? "" : Architecture::kHead;
  model.spare_heads = {"v_head"};  // TRL's critic, which it saves beside the policy that it trained
  for (const Window& window : read_windows(config, variant)) {
    const std::string layer = fmt::format("layers.{}.", model.layers.size());
    const std::string attention = layer + "self_attn.";
    model.layers.push_back({
        .attention_norm = layer + "input_layernorm",
        .qkv = {{{attention + "q_proj", model.query_width()},
                 {attention + "k_proj", model.kv_width()},
                 {attention + "v_proj", model.kv_width()}},
                model.width,
                variant.qkv_bias},
        .query_norm = variant.norms_heads ? attention + "q_norm" : "",
        .key_norm = variant.norms_heads ? attention + "k_norm" : "",
        .window = window,
        .scale = static_cast<float>(1 / std::sqrt(model.heads.head_size)),
        .attention_output = {{{attention + "o_proj", model.width}}, model.query_width(), variant.output_bias},
        .mlp_norm = layer + "post_attention_layernorm",
        .mlp_input = {{{layer + "mlp.gate_proj", model.mlp_width}, {layer + "mlp.up_proj", model.mlp_width}},
                      model.width,
                      variant.mlp_bias},
        .mlp_output = {{{layer + "mlp.down_proj", model.width}}, model.mlp_width, variant.mlp_bias},
    });
  }
}

void describe_llama(const Settings& config, Architecture& model) {
  const bool bias = config["attention_bias"].flag(false);
  describe_like_llama(
      config, {.qkv_bias = bias, .output_bias = bias, .mlp_bias = config["mlp_bias"].flag(false)}, model);
  if (!config["layer_types"]) refuse_stray_window(config, model);
}

}  // namespace tercel::families
