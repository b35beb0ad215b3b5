// Attention by tiles of keys, with an online softmax. A task takes some query rows of one KV head through
// each tile while it is in the first-level cache. Tiles start at multiples of their size and a row touches
// only the keys that it sees, so its bits do not depend on how a prompt was cut into chunks.
#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/kernels.h"
#include "core/arithmetic.h"
#include "core/attention_rules.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tercel::cpu::HWY_NAMESPACE {
namespace {

constexpr int32_t kTileKeys = 32;
constexpr int32_t kTaskRows = 16;

/// One query head's progress through its keys.
struct Row {
  HWY_ALIGN float query[Attention::kMaxHeadSize];
  HWY_ALIGN float output[Attention::kMaxHeadSize];
  int32_t query_index;
  int32_t head;
  Range visible;
  float largest;
  float total;
};

template <class T>
struct Tile {
  int32_t first;
  const T* keys[kTileKeys];
  const T* values[kTileKeys];
};

template <class T>
HWY_INLINE float dot(const float* query, const T* key, int64_t size) {
  Vec sums = splat(0);
  int64_t c = 0;
  for (; c + kLanes <= size; c += kLanes) sums = hn::MulAdd(load(query + c), load(key + c), sums);
  float sum = sum_of(sums);
  for (; c < size; ++c) sum += query[c] * static_cast<float>(key[c]);
  return sum;
}

/// output = output * decay + the weighted values, for the channels from `c` on.
template <int64_t kVectors = 4, class T>
HWY_INLINE void accumulate(float* output, float decay, const float* weights, const Tile<T>& tile, Range keys,
                           int64_t c, int64_t size) {
  for (; c + kVectors * kLanes <= size; c += kVectors * kLanes) {
    Vec sums[kVectors];
    for (int64_t v = 0; v < kVectors; ++v) sums[v] = hn::Mul(load(output + c + v * kLanes), splat(decay));
    for (int32_t j = keys.begin; j < keys.end; ++j) {
      for (int64_t v = 0; v < kVectors; ++v) {
        sums[v] = hn::MulAdd(splat(weights[j]), load(tile.values[j] + c + v * kLanes), sums[v]);
      }
    }
    for (int64_t v = 0; v < kVectors; ++v) store(sums[v], output + c + v * kLanes);
  }
  if constexpr (kVectors > 1) return accumulate<1>(output, decay, weights, tile, keys, c, size);
  for (; c < size; ++c) {
    output[c] *= decay;
    for (int32_t j = keys.begin; j < keys.end; ++j)
      output[c] += weights[j] * static_cast<float>(tile.values[j][c]);
  }
}

/// `scores` begins at the key `first`, and `keys` counts from there.
void change(float* scores, int32_t first, Range keys, const Row& row, const AttentionSequence& sequence,
            const ScoreChanges& changes) {
  const int32_t position = sequence.first_position + row.query_index;
  const float slope =
      changes.alibi_slopes ? changes.alibi_slopes[sequence.index * changes.alibi_stride + row.head] : 0;
  const auto entry = [&](const ScoreStrides& strides) {
    return offset_in(strides, sequence.index, row.head, row.query_index) + first;
  };
  float biases[kTileKeys] = {};
  if (changes.bias)
    widen(changes.bias, changes.bias_dtype, entry(changes.bias_strides) + keys.begin, keys.size(),
          biases + keys.begin);
  for (int32_t j = keys.begin; j < keys.end; ++j) {
    if (changes.softcap > 0) scores[j] = changes.softcap * std::tanh(scores[j] / changes.softcap);
    scores[j] += biases[j] - slope * static_cast<float>(std::abs(position - first - j));
    if (changes.mask && changes.mask[entry(changes.mask_strides) + j] == 0) scores[j] = -INFINITY;
  }
}

template <class T>
void absorb(Row& row, const Tile<T>& tile, Range keys, const AttentionSequence& sequence,
            const Attention& op) {
  HWY_ALIGN float weights[kTileKeys];
  std::fill_n(weights, kTileKeys, -INFINITY);
  for (int32_t j = keys.begin; j < keys.end; ++j)
    weights[j] = op.scale * dot(row.query, tile.keys[j], op.shape.head_size);
  if (op.changes.any()) change(weights, tile.first, keys, row, sequence, op.changes);
  float largest = row.largest;
  for (int32_t j = keys.begin; j < keys.end; ++j) largest = std::max(largest, weights[j]);

  Vec total = splat(0);
  for (int64_t j = 0; j < kTileKeys; j += kLanes) {
    const Vec weight = exp_of(hn::Sub(load(weights + j), splat(largest)));
    store(weight, weights + j);
    total = hn::Add(total, weight);
  }
  const float decay = std::exp(row.largest - largest);
  row.largest = largest;
  row.total = row.total * decay + sum_of(total);
  accumulate(row.output, decay, weights, tile, keys, 0, op.shape.head_size);
}

/// A KV head's rows are its query heads for the first query, then those for the second, and so on.
template <class T>
void attend(const Attention& op, const AttentionSequence& sequence, int32_t kv_head, int64_t first_row) {
  const int32_t size = op.shape.head_size;
  const int32_t group = op.shape.query_heads / op.shape.kv_heads;
  const int64_t count = std::min<int64_t>(kTaskRows, int64_t{sequence.queries} * group - first_row);
  if (count <= 0) return;
  const auto place = [&](const Heads& heads, const Row& row) {
    return sequence.query_offset(heads, row.query_index, row.head);
  };

  Row rows[kTaskRows];
  for (int64_t i = 0; i < count; ++i) {
    Row& row = rows[i];
    row.query_index = static_cast<int32_t>((first_row + i) / group);
    row.head = kv_head * group + static_cast<int32_t>((first_row + i) % group);
    widen(op.queries.data, op.queries.dtype, place(op.queries, row), size, row.query);
    std::fill_n(row.output, size, 0.0F);
    row.visible = sequence.visible(op.window, row.query_index);
    // A sink is the first key. The largest score stays finite, so that a row with no key makes no NaN.
    const float sink = op.sinks ? op.sinks[row.head] : -INFINITY;
    row.largest = std::max(sink, std::numeric_limits<float>::lowest());
    row.total = std::exp(sink - row.largest);
  }

  const Range all{rows[0].visible.begin, rows[count - 1].visible.end};
  for (int32_t first = all.begin / kTileKeys * kTileKeys; first < all.end; first += kTileKeys) {
    const auto in_tile = [&](Range keys) {
      return Range{std::max(keys.begin - first, 0), std::min(keys.end - first, kTileKeys)};
    };
    Tile<T> tile;
    tile.first = first;
    for (int32_t j = in_tile(all).begin; j < in_tile(all).end; ++j) {
      const auto [outer, token] = sequence.key_place(op, first + j);
      tile.keys[j] = static_cast<const T*>(op.keys.data) + offset_in(op.keys, outer, token, kv_head);
      tile.values[j] = static_cast<const T*>(op.values.data) + offset_in(op.values, outer, token, kv_head);
    }
    for (Row& row : std::span(rows, count)) {
      if (const Range keys = in_tile(row.visible); keys.begin < keys.end)
        absorb(row, tile, keys, sequence, op);
    }
  }

  for (Row& row : std::span(rows, count)) {
    for (int32_t c = 0; row.total != 0 && c < size; ++c) row.output[c] /= row.total;
    narrow(row.output, op.output.data, op.output.dtype, place(op.output, row), size);
    if (auto* logs = static_cast<float*>(op.log_sum_exp.data))
      logs[place(op.log_sum_exp, row)] = row.largest + std::log(row.total);
  }
}

}  // namespace

void attention_tasks(ThreadPool& pool, const Attention& op) {
  const int64_t kv_heads = op.shape.kv_heads;
  const int64_t blocks = ceil_div(op.query_extents.max_length * (op.shape.query_heads / kv_heads), kTaskRows);
  pool.for_each(op.batch * kv_heads * blocks, [&](int64_t task) {
    const AttentionSequence sequence(op, static_cast<int32_t>(task / blocks / kv_heads));
    const auto kv_head = static_cast<int32_t>(task / blocks % kv_heads);
    const int64_t block = blocks - 1 - task % blocks;  // under a causal mask, the longest first
    with_type(op.keys.dtype, [&]<class T>(T) { attend<T>(op, sequence, kv_head, block * kTaskRows); });
  });
}

}  // namespace tercel::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tercel::cpu {

HWY_EXPORT(attention_tasks);

void attention(ThreadPool& pool, const Attention& op) { HWY_DYNAMIC_DISPATCH(attention_tasks)(pool, op); }

}  // namespace tercel::cpu
#endif
