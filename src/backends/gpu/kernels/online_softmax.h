// Softmax-weighted sums that are built up a few keys at a time. Scores are in base 2.
#pragma once

#include "backends/gpu/kernels/collectives.h"

namespace tercel::gpu {

/// The largest score before any key. It is finite, so that a row with no key makes zeros and never NaN.
constexpr float kNoScore = -3e38F;

TERCEL_DEVICE float normalizer(float total) { return total == 0 ? 0 : 1 / total; }

/// A warp's 16 rows. Each lane holds its own rows' state.
template <int kChannelTiles>
struct OnlineSoftmax {
  TERCEL_DEVICE OnlineSoftmax() {
    TERCEL_UNROLL
    for (float& score : largest) score = kNoScore;
  }

  /// Turns scores into weights, and rescales what came before to match them.
  template <int kKeyTiles>
  TERCEL_DEVICE void weigh(Sums (&scores)[kKeyTiles]) {
    TERCEL_UNROLL
    for (int slot = 0; slot < Lanes::kRows; ++slot) {
      float record = largest[slot];
      for_row(scores, slot, [&](float score) { record = fmaxf(record, score); });
      record = reduce_lanes<Lanes::kRowPartners>(record, Max{});
      const float decay = fast_exp2(largest[slot] - record);
      largest[slot] = record;
      totals[slot] *= decay;
      for_row(output, slot, [&](float& sum) { sum *= decay; });
      for_row(scores, slot, [&](float& score) { totals[slot] += score = fast_exp2(score - record); });
    }
  }

  /// Until this, each lane has only its own part of the totals.
  TERCEL_DEVICE void complete_totals() {
    TERCEL_UNROLL
    for (float& total : totals) total = reduce_lanes<Lanes::kRowPartners>(total, Add{});
  }

  template <int kTiles, class F>
  TERCEL_DEVICE static void for_row(Sums (&tiles)[kTiles], int slot, const F& f) {
    TERCEL_UNROLL
    for (int i = 0; i < kTiles * Lanes::kValues; ++i) {
      if (Lanes::row_slot(i % Lanes::kValues) == slot)
        f(tiles[i / Lanes::kValues].values[i % Lanes::kValues]);
    }
  }

  Sums output[kChannelTiles] = {};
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
  TERCEL_DEVICE static PartialResult merge(const float* rows, int count, int stride, int head, int channel) {
    constexpr int kAtOnce = 10;
    PartialResult merged;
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
