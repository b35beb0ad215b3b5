// What an attention op does to a row's scores before the softmax, and to its sums after it.
#pragma once

#include "backends/gpu/kernels/online_softmax.h"
#include "backends/gpu/launchers.h"
#include "core/attention_rules.h"

namespace tercel::gpu {

/// One head of one query.
struct QueryRow {
  int query;
  int head;
};

// In these, `scores` begins at `first_key`, and `slot` is one of this lane's rows.

template <int kTiles>
TERCEL_DEVICE void hide_from(Sums (&scores)[kTiles], int slot, int first_key, int end) {
  const int limit = end - first_key - lane_column();
  for_row(scores, slot, [&](float& score, int column) { score = column < limit ? score : -INFINITY; });
}

template <int kTiles>
TERCEL_DEVICE void hide_before(Sums (&scores)[kTiles], int slot, int first_key, int begin) {
  const int limit = std::max(begin - first_key - lane_column(), 0);
  for_row(scores, slot, [&](float& score, int column) { score = column >= limit ? score : -INFINITY; });
}

/// Scales the scores, and applies `op.changes`. The row must exist, but the keys need not.
template <int kTiles>
TERCEL_DEVICE void change(Sums (&scores)[kTiles], int slot, int first_key, const Attention& op,
                          const AttentionSequence& sequence, QueryRow row) {
  const ScoreChanges& changes = op.changes;
  const int key = first_key + lane_column();
  const int keys_left = sequence.keys - key;
  const auto entry = [&](const ScoreStrides& strides) {
    return offset_in(strides, sequence.index, row.head, row.query) + key;
  };

  if (changes.softcap > 0) {
    const float rate = 2 * kLog2E * op.scale * fast_reciprocal(changes.softcap);
    for_row(scores, slot, [&](float& score, int) {
      score = changes.softcap - 2 * changes.softcap * fast_reciprocal(1 + fast_exp2(score * rate));
    });
  } else {
    for_row(scores, slot, [&](float& score, int) { score *= op.scale; });
  }
  if (changes.alibi_slopes) {
    const float slope = changes.alibi_slopes[sequence.index * changes.alibi_stride + row.head];
    const auto distance = static_cast<float>(sequence.first_position + row.query - key);
    for_row(scores, slot,
            [&](float& score, int column) { score -= slope * fabsf(distance - static_cast<float>(column)); });
  }
  if (changes.bias) {
    const void* biases = element(changes.bias, changes.bias_dtype, entry(changes.bias_strides));
    const auto add = [&](DType dtype) {
      for_row(scores, slot, [&](float& score, int column) {
        score += column < keys_left ? read(biases, dtype, column) : 0;
      });
    };
    changes.bias_dtype == DType::float32   ? add(DType::float32)
    : changes.bias_dtype == DType::float16 ? add(DType::float16)
                                           : add(DType::bfloat16);
  }
  // Rounded here, so that the softmax subtracts exactly even from the huge biases that stand in for masks.
  // The lowest float must stay above `kNoScore`, or a row of nothing else would have no keys.
  constexpr float kLeast = -1e38F;
  for_row(scores, slot, [&](float& score, int) {
    score = kLog2E * (score < kLeast && score > -INFINITY ? kLeast : score);
  });
  if (changes.mask) {
    const uint8_t* kept = changes.mask + entry(changes.mask_strides);
    for_row(scores, slot, [&](float& score, int column) {
      score = column < keys_left && kept[column] != 0 ? score : -INFINITY;
    });
  }
}

/// What `OnlineSoftmax::weigh` must still multiply by.
TERCEL_DEVICE float scale_left(const Attention& op, bool changed) { return changed ? 1 : op.scale * kLog2E; }

/// Returns what turns a row's sums into its output, and writes its log-sum-exp if this thread `leads` the
/// row.
TERCEL_DEVICE float conclude(const Attention& op, const AttentionSequence& sequence, QueryRow row,
                             float largest, float total, bool leads) {
  float decay = 1;
  if (op.sinks) {
    const float sink = op.sinks[row.head] * kLog2E;
    const float record = fmaxf(largest, sink);
    decay = fast_exp2(largest - record);
    total = total * decay + fast_exp2(sink - record);
    largest = record;
  }
  if (auto* logs = static_cast<float*>(op.log_sum_exp.data); logs && leads) {
    logs[sequence.query_offset(op.log_sum_exp, row.query, row.head)] =
        (largest + fast_log2(total)) * (1 / kLog2E);
  }
  return total == 0 ? 0 : decay * fast_reciprocal(total);
}

template <class T, int kHead, bool kGeneral>
struct AttentionForm {};

/// Calls `f` with the form of kernel that an op needs.
template <class F>
void with_attention_form(const AttentionParams& params, const F& f, bool needs_general = false) {
  const Attention& op = params.op;
  with_half_type(op.queries.dtype, [&]<class T>(T) {
    const auto with_head = [&]<int kHead>(std::integral_constant<int, kHead>) {
      if (params.is_aligned && is_plain(op) && !needs_general) return f(AttentionForm<T, kHead, false>{});
      f(AttentionForm<T, kHead, true>{});
    };
    switch (head_bucket(op.shape.head_size)) {
      case 64: return with_head(std::integral_constant<int, 64>{});
      case 128: return with_head(std::integral_constant<int, 128>{});
      default: return with_head(std::integral_constant<int, 256>{});
    }
  });
}

}  // namespace tercel::gpu
