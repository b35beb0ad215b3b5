// Softmax-weighted sums that are built up a few keys at a time. Scores are in base 2.
#pragma once

#include "backends/gpu/kernels/collectives.h"

namespace tercel::gpu {

/// The largest score before any key. It is finite, so that a row with no key makes zeros and never NaN.
constexpr float kNoScore = -3e38F;

/// Calls `f(value, column)` for this lane's values in one of its rows. Columns count from `lane_column()`,
/// and so are constants.
template <int kTiles, class F>
TERCEL_DEVICE void for_row(Sums (&tiles)[kTiles], int slot, const F& f) {
  TERCEL_UNROLL
  for (int i = 0; i < kTiles * Lanes::kValues; ++i) {
    const int t = i / Lanes::kValues;
    const int v = i % Lanes::kValues;
    if (Lanes::row_slot(v) == slot) f(tiles[t].values[v], t * kTile + Lanes::column(0, v));
  }
}

/// What each of a lane's rows must be multiplied by.
struct RowFactors {
  float at[Lanes::kRows];

  template <int kTiles>
  TERCEL_DEVICE void apply(Sums (&tiles)[kTiles]) const {
    TERCEL_UNROLL
    for (int slot = 0; slot < Lanes::kRows; ++slot)
      for_row(tiles, slot, [&](float& sum, int) { sum *= at[slot]; });
  }
};

/// A warp's 16 rows. Each lane holds its own rows' state.
struct OnlineSoftmax {
  TERCEL_DEVICE OnlineSoftmax() {
    TERCEL_UNROLL
    for (float& score : largest) score = kNoScore;
  }

  /// Turns scores, which are yet to be multiplied by a positive `scale`, into weights. Returns what brings
  /// the sums so far into line with them.
  template <class T, int kKeyTiles>
  TERCEL_DEVICE RowFactors weigh(Sums (&scores)[kKeyTiles], float scale, Operand<T> (&weights)[kKeyTiles]) {
    RowFactors decay;
    TERCEL_UNROLL
    for (int slot = 0; slot < Lanes::kRows; ++slot) {
      float record = -INFINITY;
      for_row(scores, slot, [&](float score, int) { record = fmaxf(record, score); });
      record = fmaxf(largest[slot], scale * reduce_lanes<Lanes::kRowPartners>(record, Max{}));
      decay.at[slot] = fast_exp2(largest[slot] - record);
      largest[slot] = record;
      totals[slot] *= decay.at[slot];
    }
    try_weigh(scores, scale, weights);
    return decay;
  }

  /// Likewise, but against the largest scores of earlier keys. That needs no maximum, no shuffle and no
  /// rescaling, and is as accurate so long as the weights fit their type. Returns whether this lane's did.
  template <class T, int kKeyTiles>
  TERCEL_DEVICE bool try_weigh(const Sums (&scores)[kKeyTiles], float scale,
                               Operand<T> (&weights)[kKeyTiles]) {
    constexpr float kHeaviest = 4096;
    float added[Lanes::kRows] = {};
    TERCEL_UNROLL
    for (int i = 0; i < kKeyTiles * Lanes::kValues; i += 2) {
      const int slot = Lanes::row_slot(i % Lanes::kValues);
      const float* pair = scores[i / Lanes::kValues].values + i % Lanes::kValues;
      const float first = fast_exp2(fmaf(pair[0], scale, -largest[slot]));
      const float second = fast_exp2(fmaf(pair[1], scale, -largest[slot]));
      weights[i / Lanes::kValues].pairs[i % Lanes::kValues / 2] = make_pair<T>(first, second);
      added[slot] += first + second;
    }
    bool fits = true;
    TERCEL_UNROLL
    for (int slot = 0; slot < Lanes::kRows; ++slot) {
      totals[slot] += added[slot];
      fits &= added[slot] < kHeaviest;
    }
    return fits;
  }

  /// Of a whole row. Each lane keeps only its own part.
  TERCEL_DEVICE float total(int slot) const { return reduce_lanes<Lanes::kRowPartners>(totals[slot], Add{}); }

  float largest[Lanes::kRows];
  float totals[Lanes::kRows] = {};
};

/// Four channels of a row's result for some of its keys. In memory, a row is `head` sums, the largest score
/// and the total.
struct PartialResult {
  Packet<float> sums{};
  float largest = kNoScore;
  float total = 0;

  TERCEL_DEVICE static PartialResult load(const float* row, int head, int channel) {
    const auto state = *reinterpret_cast<const Packet<float, 2>*>(row + head);
    return {*reinterpret_cast<const Packet<float>*>(row + channel), state.at[0], state.at[1]};
  }

  TERCEL_DEVICE void store(float* row, int head, int channel) const {
    *reinterpret_cast<Packet<float>*>(row + channel) = sums;
    if (channel == 0) *reinterpret_cast<Packet<float, 2>*>(row + head) = {{largest, total}};
  }

  /// Merges `count` rows that are `stride` apart.
  template <int kAtOnce>
  TERCEL_DEVICE static PartialResult merge(const float* rows, int count, int stride, int head, int channel) {
    PartialResult merged;
    TERCEL_LOOP
    for (int first = 0; first < count; first += kAtOnce) {
      PartialResult parts[kAtOnce];
      TERCEL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < count) parts[i] = load(rows + (first + i) * stride, head, channel);
      }
      float record = merged.largest;
      TERCEL_UNROLL
      for (const PartialResult& part : parts) record = fmaxf(record, part.largest);
      PartialResult next{.largest = record};
      next.add(merged);
      TERCEL_UNROLL
      for (const PartialResult& part : parts) next.add(part);
      merged = next;
    }
    return merged;
  }

  TERCEL_DEVICE void add(const PartialResult& part) {
    const float weight = fast_exp2(part.largest - largest);
    total += part.total * weight;
    TERCEL_UNROLL
    for (int i = 0; i < 4; ++i) sums.at[i] += part.sums.at[i] * weight;
  }
};

}  // namespace tercel::gpu
