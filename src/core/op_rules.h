// Rules of the ops that the CPU and GPU kernels share. The reference states them again for itself.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/portable.h"
#include "tercel/ops.h"

namespace tercel {

/// The integers from `begin` up to, but without, `end`.
struct Range {
  int32_t begin;
  int32_t end;
};

/// One sequence of an attention op.
struct AttentionSequence {
  TERCEL_PORTABLE AttentionSequence(const Attention& op, int32_t index)
      : index(index),
        first_query(op.query_extents.starts ? op.query_extents.starts[index] : 0),
        queries(op.query_extents.lengths ? op.query_extents.lengths[index] : op.query_extents.max_length),
        first_key(op.key_extents.starts ? op.key_extents.starts[index] : 0),
        keys(op.key_extents.lengths ? op.key_extents.lengths[index] : op.key_extents.max_length) {}

  /// The keys that a query sees. The range is empty, or backwards, if there are none.
  TERCEL_PORTABLE Range visible(const Window& window, int32_t query) const {
    const int32_t position = keys - queries + query;
    return {std::max(0, position - window.left), std::min(keys, position + window.right + 1)};
  }

  /// The offset of a head in the queries or the output.
  TERCEL_PORTABLE int64_t query_offset(const Heads& heads, int32_t query, int32_t head) const {
    return index * heads.outer + (first_query + query) * heads.token + head * heads.head;
  }

  /// The offset of a head in the keys or the values.
  TERCEL_PORTABLE int64_t key_offset(const Heads& heads, const Pages& pages, int32_t key,
                                     int32_t head) const {
    const int32_t token = first_key + key;
    if (!pages.table) return index * heads.outer + token * heads.token + head * heads.head;
    const int32_t page = pages.table[index * pages.stride + (token >> log2_of_power(pages.size))];
    return page * heads.outer + (token & (pages.size - 1)) * heads.token + head * heads.head;
  }

  int32_t index;
  int32_t first_query;
  int32_t queries;
  int32_t first_key;
  int32_t keys;
};

/// The offset of a head in a cache, for one of `RotaryAppend::slots`.
TERCEL_PORTABLE int64_t slot_offset(const Heads& cache, int32_t page_size, int32_t slot, int32_t head) {
  return slot / page_size * cache.outer + slot % page_size * cache.token + head * cache.head;
}

/// The row of the table that an embed op reads for a token.
TERCEL_PORTABLE int32_t token_to_embed(const Embed& op, int64_t row) {
  const int32_t token = op.tokens[row];
  return token >= 0 ? token : std::max(0, op.sampled[~token].token);
}

TERCEL_PORTABLE bool is_allowed(const uint32_t* mask, int32_t token) {
  return !mask || (mask[token / 32] >> (token % 32) & 1) != 0;
}

TERCEL_PORTABLE float penalize(const Sampling& sampling, float logit, int32_t generated) {
  logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
  if (generated == 0) return logit;
  return logit - sampling.frequency_penalty * static_cast<float>(generated) - sampling.presence_penalty;
}

}  // namespace tercel
