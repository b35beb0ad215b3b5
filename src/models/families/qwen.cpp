// Qwen2 is Llama with biases on its queries, keys and values. Qwen3 norms each query and key head instead.
#include "models/families/llama.h"
#include "models/families/table.h"

namespace tercel::families {
namespace {

/// Both may turn on a sliding window in their later layers.
LlamaVariant qwen_variant(const Settings& config) {
  LlamaVariant variant{.positions = 32768, .kv_heads = 32};
  if (config["use_sliding_window"].flag(false)) {
    variant.window = read_window(config);
    variant.first_sliding = static_cast<int32_t>(config["max_window_layers"].integer(0, kMaxLayers, 28));
  }
  return variant;
}

}  // namespace

void describe_qwen2(const Settings& config, Architecture& model) {
  LlamaVariant variant = qwen_variant(config);
  variant.qkv_bias = true;
  describe_like_llama(config, variant, model);
}

void describe_qwen3(const Settings& config, Architecture& model) {
  LlamaVariant variant = qwen_variant(config);
  variant.head_size = 128;
  variant.qkv_bias = variant.output_bias = config["attention_bias"].flag(false);
  variant.norms_heads = true;
  describe_like_llama(config, variant, model);
}

}  // namespace tercel::families
