#include "models/families/common.h"

#include <fmt/format.h>

#include <cmath>

namespace tercel::families {

int32_t read_size(const Settings& value, std::optional<int64_t> fallback, int32_t most) {
  return static_cast<int32_t>(value.integer(1, most, fallback));
}

Activation read_activation(const Settings& value, std::string_view fallback) {
  const std::string name = value.text(fallback);
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") return Activation::gelu_tanh;
  if (name == "relu") return Activation::relu;
  value.refuse("silu, gelu, gelu_new or relu");
}

void refuse_stray_window(const Settings& config, const Architecture& model) {
  const Settings window = config["sliding_window"];
  if (const double length = window.number(0); length > 0 && length < model.positions) {
    window.refuse(fmt::format(
        "null, or max_position_embeddings no larger than it: a {} model has no window, yet transformers "
        "applies one after the prompt. Change either in config.json",
        model.family));
  }
}

void describe_heads(const Settings& width, const Settings& count, Architecture& model) {
  const int32_t heads = read_size(count, {}, kMaxHeads);
  model.width = read_size(width);
  if (model.width % heads != 0) width.refuse(fmt::format("a multiple of the {} heads", heads));
  model.heads = {heads, heads, model.width / heads};
}

void describe_encoder(const Settings& config, const Settings& layers, const EncoderNames& names,
                      Architecture& model) {
  model.is_encoder = true;
  model.positions = read_size(config["max_position_embeddings"], 512, kMaxPositions);
  model.norm = Norm::Kind::layer;
  model.token_embedding = "embeddings.word_embeddings";
  model.position_embedding = "embeddings.position_embeddings";
  model.embedding_norm = "embeddings.LayerNorm";
  const int32_t width = model.width;
  for (int32_t i = 0; i < read_size(layers, {}, kMaxLayers); ++i) {
    const std::string layer = fmt::format("{}.{}.", names.layers, i);
    model.layers.push_back({
        .attention_norm = layer + names.attention_norm,
        .qkv = {{{layer + names.query, width}, {layer + names.key, width}, {layer + names.value, width}},
                width,
                true},
        .scale = static_cast<float>(1 / std::sqrt(model.heads.head_size)),
        .attention_output = {{{layer + names.attention_output, width}}, width, true},
        .mlp_norm = layer + names.mlp_norm,
        .mlp_input = {{{layer + names.mlp_input, model.mlp_width}}, width, true},
        .mlp_output = {{{layer + names.mlp_output, width}}, model.mlp_width, true},
    });
  }
}

}  // namespace tercel::families
