#include "models/architecture.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"

namespace tercel {
namespace {

constexpr int32_t kMaxLayers = 1024;
constexpr int32_t kMaxHeads = 1024;
constexpr int32_t kMaxPositions = 1 << 24;

int32_t size(const Settings& value, std::optional<int64_t> fallback = {}, int32_t most = 1 << 22) {
  return static_cast<int32_t>(value.integer(1, most, fallback));
}

Activation activation(const Settings& value, std::string_view fallback) {
  const std::string name = value.text(fallback);
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") return Activation::gelu_tanh;
  if (name == "relu") return Activation::relu;
  value.refuse("silu, gelu, gelu_new or relu");
}

/// Causal, over the last `length` tokens with the query's own, or over all if that is 0.
Window causal(int32_t length) { return {.left = length > 0 ? length - 1 : kUnbounded, .right = 0}; }

int32_t window_length(const Settings& config, std::string_view family, int32_t layer) {
  // A window that is not mentioned is 4096 long. One that is null is none.
  const auto length = static_cast<int32_t>(
      config["sliding_window"].integer(0, kMaxPositions, config.has("sliding_window") ? 0 : 4096));
  if (family == "mistral") return length;
  if (family == "llama" || !config["use_sliding_window"].flag(false)) return 0;
  const auto types = config["layer_types"].items();
  if (std::ssize(types) > kMaxLayers) config["layer_types"].refuse("one for each layer");
  if (layer < std::ssize(types)) return types[layer].text() == "sliding_attention" ? length : 0;
  return layer >= config["max_window_layers"].integer(0, kMaxLayers, 28) ? length : 0;
}

/// Llama, and the families that differ from it only in biases, head norms and windows.
void describe_llama(const Settings& config, Architecture& model) {
  const bool is_qwen2 = model.family == "qwen2";
  const bool is_qwen3 = model.family == "qwen3";
  const int32_t heads = size(config["num_attention_heads"], {}, kMaxHeads);
  model.width = size(config["hidden_size"]);
  model.mlp_width = size(config["intermediate_size"]);
  model.heads = {heads, size(config["num_key_value_heads"], heads, heads),
                 size(config["head_dim"], is_qwen3 ? 128 : model.width / heads)};
  // A larger head is refused later, and must not cost time first.
  model.rotary = RotaryFrequencies::read(config, std::min(model.heads.head_size, Attention::kMaxHeadSize));
  const int64_t positions = size(config["max_position_embeddings"], 2048, kMaxPositions);
  model.positions =
      static_cast<int32_t>(std::clamp<int64_t>(model.rotary.positions, positions, kMaxPositions));
  model.norm_epsilon = static_cast<float>(config["rms_norm_eps"].positive(1e-6));
  model.activation = activation(config["hidden_act"], "silu");

  model.prefix = "model.";
  model.token_embedding = "embed_tokens";
  model.final_norm = "norm";
  model.head = config["tie_word_embeddings"].flag(false) ? "" : "lm_head";
  const bool attention_bias = (is_qwen3 || model.family == "llama") && config["attention_bias"].flag(false);
  const bool mlp_bias = model.family == "llama" && config["mlp_bias"].flag(false);
  for (int32_t i = 0; i < size(config["num_hidden_layers"], {}, kMaxLayers); ++i) {
    const std::string layer = fmt::format("layers.{}.", i);
    const std::string attention = layer + "self_attn.";
    model.layers.push_back({
        .attention_norm = layer + "input_layernorm",
        .qkv = {{{attention + "q_proj", model.query_width()},
                 {attention + "k_proj", model.kv_width()},
                 {attention + "v_proj", model.kv_width()}},
                model.width,
                attention_bias || is_qwen2},
        .query_norm = is_qwen3 ? attention + "q_norm" : "",
        .key_norm = is_qwen3 ? attention + "k_norm" : "",
        .window = causal(window_length(config, model.family, i)),
        .scale = static_cast<float>(1 / std::sqrt(model.heads.head_size)),
        .attention_output = {{{attention + "o_proj", model.width}}, model.query_width(), attention_bias},
        .mlp_norm = layer + "post_attention_layernorm",
        .mlp_input = {{{layer + "mlp.gate_proj", model.mlp_width}, {layer + "mlp.up_proj", model.mlp_width}},
                      model.width,
                      mlp_bias},
        .mlp_output = {{{layer + "mlp.down_proj", model.width}}, model.mlp_width, mlp_bias},
    });
  }
}

/// For the families whose heads divide the width among them.
void describe_heads(const Settings& width, const Settings& count, Architecture& model) {
  const int32_t heads = size(count, {}, kMaxHeads);
  model.width = size(width);
  if (model.width % heads != 0) width.refuse(fmt::format("a multiple of the {} heads", heads));
  model.heads = {heads, heads, model.width / heads};
}

void describe_gpt2(const Settings& config, Architecture& model) {
  describe_heads(config["n_embd"], config["n_head"], model);
  model.mlp_width = size(config["n_inner"], int64_t{4} * model.width);
  model.positions = size(config["n_positions"], 1024, kMaxPositions);
  model.norm = Norm::Kind::layer;
  model.norm_epsilon = static_cast<float>(config["layer_norm_epsilon"].positive(1e-5));
  model.activation = activation(config["activation_function"], "gelu_new");

  model.prefix = "transformer.";
  model.transposed = true;
  model.token_embedding = "wte";
  model.position_embedding = "wpe";
  model.final_norm = "ln_f";
  model.head = config["tie_word_embeddings"].flag(true) ? "" : "lm_head";
  const double scale = config["scale_attn_weights"].flag(true) ? 1 / std::sqrt(model.heads.head_size) : 1;
  const bool scale_by_layer = config["scale_attn_by_inverse_layer_idx"].flag(false);
  for (int32_t i = 0; i < size(config["n_layer"], {}, kMaxLayers); ++i) {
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

/// What the parts of an encoder's layer are called.
struct EncoderNames {
  const char *layers, *query, *key, *value, *attention_output, *attention_norm, *mlp_input, *mlp_output,
      *mlp_norm;
};

void describe_encoder(const Settings& config, const Settings& layers, const EncoderNames& names,
                      Architecture& model) {
  model.is_encoder = true;
  model.positions = size(config["max_position_embeddings"], 512, kMaxPositions);
  model.norm = Norm::Kind::layer;
  model.token_embedding = "embeddings.word_embeddings";
  model.position_embedding = "embeddings.position_embeddings";
  model.embedding_norm = "embeddings.LayerNorm";
  const int32_t width = model.width;
  for (int32_t i = 0; i < size(layers, {}, kMaxLayers); ++i) {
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

/// BERT, and the RoBERTas, which differ from it only in their positions.
void describe_bert(const Settings& config, Architecture& model) {
  if (const Settings kind = config["position_embedding_type"]; kind.text("absolute") != "absolute")
    kind.refuse("absolute");
  if (config["is_decoder"].flag(false)) config["is_decoder"].refuse("false");
  describe_heads(config["hidden_size"], config["num_attention_heads"], model);
  model.mlp_width = size(config["intermediate_size"]);
  model.token_types = size(config["type_vocab_size"], 2);
  model.norm_epsilon = static_cast<float>(config["layer_norm_eps"].positive(1e-12));
  model.activation = activation(config["hidden_act"], "gelu");

  model.prefix = model.family == "bert" ? "bert." : "roberta.";
  model.type_embedding = "embeddings.token_type_embeddings";
  describe_encoder(config, config["num_hidden_layers"],
                   {"encoder.layer", "attention.self.query", "attention.self.key", "attention.self.value",
                    "attention.output.dense", "attention.output.LayerNorm", "intermediate.dense",
                    "output.dense", "output.LayerNorm"},
                   model);
  if (model.family == "bert") return;
  model.padding_token = static_cast<int32_t>(config["pad_token_id"].integer(0, kMaxPositions, 1));
  if (model.first_position() >= model.positions)
    config["max_position_embeddings"].refuse("more than pad_token_id + 1");
}

void describe_distilbert(const Settings& config, Architecture& model) {
  describe_heads(config["dim"], config["n_heads"], model);
  model.mlp_width = size(config["hidden_dim"]);
  model.norm_epsilon = 1e-12F;
  model.activation = activation(config["activation"], "gelu");

  model.prefix = "distilbert.";
  describe_encoder(config, config["n_layers"],
                   {"transformer.layer", "attention.q_lin", "attention.k_lin", "attention.v_lin",
                    "attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"},
                   model);
}

/// The oldest configs do not say.
std::string family_of(const Settings& config) {
  if (config["model_type"]) return config["model_type"].text();
  if (config["n_embd"]) return "gpt2";
  if (config["hidden_dim"]) return "distilbert";
  if (!config["type_vocab_size"]) config["model_type"].refuse("a string");
  return size(config["type_vocab_size"]) == 1 ? "roberta" : "bert";
}

}  // namespace

Architecture Architecture::read_decoder(const Settings& config) {
  Architecture model = read(config);
  require<CheckpointError>(
      !model.is_encoder,
      "this {} model is an encoder, which cannot generate text: it can embed, classify or rerank",
      model.family);
  return model;
}

Architecture Architecture::read(const Settings& config) {
  Architecture model;
  model.family = family_of(config);
  if (model.family == "bert" || model.family == "roberta" || model.family == "xlm-roberta") {
    describe_bert(config, model);
  } else if (model.family == "distilbert") {
    describe_distilbert(config, model);
  } else if (model.family == "gpt2") {
    describe_gpt2(config, model);
  } else if (model.family == "llama" || model.family == "mistral" || model.family == "qwen2" ||
             model.family == "qwen3") {
    describe_llama(config, model);
  } else {
    fail<CheckpointError>(
        "the architecture {} is not supported: Tercel runs gpt2, llama, mistral, qwen2, qwen3, bert, "
        "roberta, xlm-roberta and distilbert",
        quote(model.family));
  }
  model.vocabulary = size(config["vocab_size"]);
  const std::string dtype = (config["dtype"] | config["torch_dtype"]).text("");
  if (dtype == "float16") model.dtype = DType::float16;
  if (dtype == "bfloat16") model.dtype = DType::bfloat16;

  const auto [query_heads, kv_heads, head_size] = model.heads;
  require<CheckpointError>(query_heads % kv_heads == 0,
                           "the config has {} attention heads, which cannot share {} KV heads evenly",
                           query_heads, kv_heads);
  require<CheckpointError>(
      head_size > 0 && head_size <= Attention::kMaxHeadSize && model.rotary.size() <= head_size,
      "the config has a head size of {}, expected an even number up to {}", head_size,
      Attention::kMaxHeadSize);
  return model;
}

}  // namespace tercel
