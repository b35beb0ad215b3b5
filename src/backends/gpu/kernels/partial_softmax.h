// A row's attention over some of its keys, and how two such results are folded into one.
#pragma once

#include "backends/gpu/kernels/online_softmax.h"

namespace tercel::gpu {

/// The largest score among some keys, and the total of their weights against that score. Folding with an
/// empty result is exact, in either direction.
struct alignas(8) SoftmaxMass {
  /// Brings two results' sums to one scale, and adds them.
  struct Blend {
    TERCEL_DEVICE float operator()(float earlier, float later) const {
      return fmaf(later, later_factor, earlier * earlier_factor);
    }

    float earlier_factor;
    float later_factor;
  };

  /// Takes in the next keys, and returns what does the same for the sums.
  TERCEL_DEVICE Blend fold(const SoftmaxMass& later) {
    const float record = fmaxf(largest, later.largest);
    const Blend blend{fast_exp2(largest - record), fast_exp2(later.largest - record)};
    *this = {record, blend(total, later.total)};
    return blend;
  }

  float largest = kNoScore;
  float total = 0;
};

TERCEL_DEVICE float largest_scaled(float record, float scale) { return fmaxf(kNoScore, scale * record); }

/// Turns the scores of 16 of a leaf's keys into weights against the leaf's `largest`, and returns their
/// totals.
template <class T>
TERCEL_DEVICE RowValues weigh_tile(const Sums& scores, float scale, const RowValues& largest,
                                   Operand<T>& weights) {
  OnlineSoftmax softmax;
  TERCEL_UNROLL
  for (int slot = 0; slot < Lanes::kRows; ++slot) softmax.largest[slot] = largest.at[slot];
  Operand<T> tile[1];
  softmax.try_weigh({scores}, scale, tile);
  weights = tile[0];
  RowValues totals;
  TERCEL_UNROLL
  for (int slot = 0; slot < Lanes::kRows; ++slot) totals.at[slot] = softmax.total(slot);
  return totals;
}

/// Combines a value from each of a leaf's tiles of keys, as a tree.
template <int kTiles, class Combine>
TERCEL_DEVICE float across_tiles(Packet<float, kTiles> values, Combine combine) {
  TERCEL_UNROLL
  for (int half = kTiles / 2; half > 0; half /= 2) {
    TERCEL_UNROLL
    for (int i = 0; i < half; ++i) values.at[i] = combine(values.at[i], values.at[i + half]);
  }
  return values.at[0];
}

/// In memory, a row of a partial result is a head's sums and then its `SoftmaxMass`.
template <int kHead>
TERCEL_DEVICE void store_partial_pair(float* row, int channel, float first, float second, SoftmaxMass mass) {
  *reinterpret_cast<Packet<float, 2>*>(row + channel) = {{first, second}};
  if (channel == 0) *reinterpret_cast<SoftmaxMass*>(row + kHead) = mass;
}

/// Four channels of one row.
struct PartialResult {
  TERCEL_DEVICE void fold(const PartialResult& later) {
    const SoftmaxMass::Blend blend = mass.fold(later.mass);
    TERCEL_UNROLL
    for (int i = 0; i < 4; ++i) sums.at[i] = blend(sums.at[i], later.sums.at[i]);
  }

  Packet<float> sums{};
  SoftmaxMass mass;
};

/// A warp's share of 16 rows: `kTiles` tiles of channels.
template <int kTiles>
struct PartialTile {
  TERCEL_DEVICE void fold(const PartialTile& later) {
    Blends blends;
    TERCEL_UNROLL
    for (int slot = 0; slot < Lanes::kRows; ++slot) blends[slot] = masses[slot].fold(later.masses[slot]);
    TERCEL_UNROLL
    for (int c = 0; c < kTiles; ++c) blend(blends, sums[c], later.sums[c]);
  }

  /// Folds in a leaf, whose tile t of keys has `weights(t)`, and values that `load(t, channel, operands)`
  /// reads. The leaf's own sums are made a few channels at a time, to save registers.
  template <class T, int kKeyTiles, class Weights, class Load>
  TERCEL_DEVICE void fold_leaf(const RowValues& largest, const RowValues& totals, const Weights& weights,
                               const Load& load) {
    constexpr int kDealt = Lanes::kTransposedTiles;
    Blends blends;
    TERCEL_UNROLL
    for (int slot = 0; slot < Lanes::kRows; ++slot)
      blends[slot] = masses[slot].fold({largest.at[slot], totals.at[slot]});
    TERCEL_UNROLL
    for (int c = 0; c < kTiles; c += kDealt) {
      Sums leaf[kDealt] = {};
      TERCEL_UNROLL
      for (int t = 0; t < kKeyTiles; ++t) {
        OperandY<T> values[kDealt];
        load(t, c * kTile, values);
        TERCEL_UNROLL
        for (int i = 0; i < kDealt; ++i) multiply(leaf[i], weights(t), values[i]);
      }
      TERCEL_UNROLL
      for (int i = 0; i < kDealt; ++i) blend(blends, sums[c + i], leaf[i]);
    }
  }

  Sums sums[kTiles] = {};
  SoftmaxMass masses[Lanes::kRows];

 private:
  using Blends = SoftmaxMass::Blend[Lanes::kRows];

  TERCEL_DEVICE static void blend(const Blends& blends, Sums& earlier, const Sums& later) {
    TERCEL_UNROLL
    for (int v = 0; v < Lanes::kValues; ++v)
      earlier.values[v] = blends[Lanes::row_slot(v)](earlier.values[v], later.values[v]);
  }
};

}  // namespace tercel::gpu
