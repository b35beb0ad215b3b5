// Qwen2 is Llama with biases on its queries, keys and values. Qwen3 norms each query and key head instead.
// On text, their vision-language models are the same but for some defaults.
#include "models/families/llama.h"

namespace tercel::families {
namespace {

/// Turns on a sliding window in the later layers, if the config asks for one.
LlamaVariant with_late_window(const Settings& config, int32_t full_layers, LlamaVariant variant) {
  variant.window = 0;
  if (!config["use_sliding_window"].flag(false)) return variant;
  variant.window = read_window(config, 4096);
  variant.slides = [first = config["max_window_layers"].integer(0, kMaxLayers, full_layers)](int32_t layer) {
    return layer >= first;
  };
  return variant;
}

/// The prompt and the default instruction are those that the model was trained with. vLLM has the same flag.
RerankerRecipe qwen3_reranker() {
  return {
      .name = "Qwen3-Reranker",
      .flag = "is_original_qwen3_reranker",
      .chat_template =
          "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
          "Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n"
          "<|im_start|>user\n"
          "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
          "{% for m in messages if m.role == 'query' %}<Query>: {{ m.content }}\n{% endfor %}"
          "{% for m in messages if m.role == 'document' %}<Document>: {{ m.content }}{% endfor %}"
          "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}",
      .true_token = "yes",
      .false_token = "no"};
}

}  // namespace

void describe_qwen2(const Settings& config, ModelSpec& model) {
  const LlamaVariant variant{.kv_heads = 32, .positions = 32768, .qkv_bias = true};
  describe_like_llama(config, with_late_window(config, 28, variant), model);
}

void describe_qwen3(const Settings& config, ModelSpec& model) {
  LlamaVariant variant{.kv_heads = 32, .head_size = 128, .positions = 32768, .norms_heads = true};
  describe_like_llama(config, with_late_window(config, 28, variant.read_biases(config)), model);
  model.reranker = qwen3_reranker();
}

void describe_qwen2_5_vl(const Settings& config, ModelSpec& model) {
  const Settings text = config["text_config"] | config;  // the published configs are flat
  const LlamaVariant variant{
      .kv_heads = 8, .positions = 32768, .epsilon = 1e-5, .rotary = {{.theta = 1e6}}, .qkv_bias = true};
  describe_like_llama(text, with_late_window(text, 80, variant), model);
  // Unlike in other wrappers, either level may tie the embedding.
  const bool is_tied_inside = model.is_tied;
  wrap_in_multimodal(config, /*is_tied_by_default=*/false, model);
  model.is_tied |= is_tied_inside;
}

void describe_qwen3_vl(const Settings& config, ModelSpec& model) {
  const Settings text = config["text_config"];
  LlamaVariant variant{
      .kv_heads = 32, .head_size = 128, .positions = 128000, .rotary = {{.theta = 5e5}}, .norms_heads = true};
  describe_like_llama(text, variant.read_biases(text), model);
  wrap_in_multimodal(config, /*is_tied_by_default=*/false, model);
}

}  // namespace tercel::families
