// Where each lane's values lie in the tile product  Z[i][j] += sum over k of X[i][k] * Y[j][k],  with all
// of i, j and k below 16. Z is laid out like X, so one product's result can be the next one's X as it is.
#pragma once

#include <cstdint>

namespace tercel::gpu {

struct Coordinate {
  int row;
  int column;
};

/// Two mma.m16n8k16 side by side, with X as the A operand.
struct NvidiaLanes {
  static constexpr int kCount = 32;
  static constexpr int kValues = 8;  ///< of a tile in a lane; values 2n and 2n + 1 are neighbours in a row
  static constexpr int kRows = 2;    ///< of X or Z that a lane has values from
  static constexpr int kRowPartners = 0b00011;  ///< lanes that differ only in these bits share their rows
  static constexpr bool kTakesSubnormals = true;

  static constexpr int row_slot(int value) { return value / 2 % 2; }
  static constexpr int row(int lane, int slot) { return lane / 4 + 8 * slot; }
  static constexpr int column(int lane, int value) { return 2 * (lane % 4) + value % 2 + 8 * (value / 4); }
  static constexpr Coordinate y(int lane, int value) {
    return {lane / 4 + 8 * (value / 4), 2 * (lane % 4) + value % 2 + 8 * (value / 2 % 2)};
  }
};

/// v_mfma_f32_16x16x16. Its result is laid out like its B operand, so X is B, and it computes Z transposed.
struct CdnaLanes {
  static constexpr int kCount = 64;
  static constexpr int kValues = 4;
  static constexpr int kRows = 1;
  static constexpr int kRowPartners = 0b110000;
  static constexpr bool kTakesSubnormals = false;

  static constexpr int row_slot(int /*value*/) { return 0; }
  static constexpr int row(int lane, int /*slot*/) { return lane % 16; }
  static constexpr int column(int lane, int value) { return 4 * (lane / 16) + value; }
  static constexpr Coordinate y(int lane, int value) { return {row(lane, 0), column(lane, value)}; }
};

/// A lane's share of X or Y: pairs of the 16-bit type `T`.
template <class Lanes, class T>
struct OperandOf {
  uint32_t pairs[Lanes::kValues / 2];
};

/// A lane's share of Z.
template <class Lanes>
struct SumsOf {
  float values[Lanes::kValues];
};

}  // namespace tercel::gpu
