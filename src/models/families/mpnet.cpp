// MPNet: RoBERTa without token types, and with T5's bias by relative position on every layer's scores.
#include <algorithm>
#include <bit>

#include "models/families/bert.h"

namespace tercel::families {
namespace {

/// Each direction has 16 buckets: one for each distance below 8, and then two for each doubling.
int32_t relative_bucket(int32_t key_minus_query) {
  const auto distance = static_cast<uint64_t>(std::abs(key_minus_query));
  const auto far =
      1 + static_cast<int32_t>(std::bit_width(distance * distance));  // floor(2 + 2 log2 distance)
  return (key_minus_query > 0 ? 16 : 0) + (distance < 8 ? static_cast<int32_t>(distance) : std::min(far, 15));
}

}  // namespace

void describe_mpnet(const Settings& config, ModelSpec& model) {
  BertVariant variant = BertVariant::read(config);
  variant.query = "attention.attn.q";
  variant.key = "attention.attn.k";
  variant.value = "attention.attn.v";
  variant.attention_output = "attention.attn.o";
  variant.attention_norm = "attention.LayerNorm";
  describe_like_bert(config, variant, model);
  take_after_roberta(config, /*padding_token=*/1, model);  // whatever the config's pad_token_id says

  config["relative_attention_num_buckets"].expect("32");
  model.relative_bias = {"encoder.relative_attention_bias", 32, relative_bucket};
  model.naming = {"mpnet."};
}

}  // namespace tercel::families
