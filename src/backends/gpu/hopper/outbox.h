// How a warp's sums reach their matrix: as patches, which the copy engine takes from shared memory.
#pragma once

#include "backends/gpu/hopper/copy.h"
#include "backends/gpu/kernels/values.h"

namespace tercel::gpu::hopper {

/// The offset of a value in a swizzled patch.
template <class T>
TERCEL_DEVICE uint32_t place_in_patch(int row, int column) {
  constexpr int kRowBytes = PatchMap::kColumns * sizeof(T);
  return row * kRowBytes + (column * sizeof(T) ^ row * kRowBytes / 128 * 16 % kRowBytes);
}

/// For one whole warp, which calls `await_empty`, `put` and `send`, and goes on while the patches leave. They
/// leave several at a time, because the proxy fence before a copy takes much longer than writing a patch.
class Outbox {
 public:
  static constexpr int kTiles = PatchMap::kColumns / kTile;  ///< in a patch
  template <class T>
  static constexpr int kPatchBytes = PatchMap::kValues * sizeof(T);

  /// The address is a multiple of 1024. To be added to, a matrix must have no ragged column.
  TERCEL_DEVICE Outbox(uint32_t address, const PatchMap& matrix, bool adds)
      : address_(address), matrix_(matrix), adds_(adds) {}

  TERCEL_DEVICE static void await_empty() {
    await_patches();
    sync_warp();
  }

  /// Fills an empty outbox with a row of patches, as values of type `T`.
  template <class T, int kPatches>
  TERCEL_DEVICE void put(const Sums* tiles) const {
    TERCEL_UNROLL
    for (int t = 0; t < kPatches * kTiles; ++t)
      put_tile<T>(address_ + t / kTiles * kPatchBytes<T>, t % kTiles, tiles[t].values);
  }

  template <class T>
  TERCEL_DEVICE void send(int patches, int row, int column) const {
    publish_shared();
    sync_warp();
    if (is_elected()) {
      TERCEL_UNROLL
      for (int i = 0, at = column; i < patches; ++i, at += PatchMap::kColumns) {
        if (at != matrix_.ragged_column) send_patch(matrix_, row, at, address_ + i * kPatchBytes<T>, adds_);
      }
      commit_patches();
    }
    if (const int ragged = matrix_.ragged_column - column;
        ragged >= 0 && ragged < patches * PatchMap::kColumns)
      write_by_hand<T>(address_ + ragged / PatchMap::kColumns * kPatchBytes<T>, row);
  }

 private:
  template <class T>
  TERCEL_DEVICE static void put_tile(uint32_t patch, int tile, const float* z) {
    const int lane = lane_index();
    if constexpr (std::is_same_v<T, float>) {
      TERCEL_UNROLL
      for (int v = 0; v < Lanes::kValues; v += 2) {
        const uint32_t to = patch + place_in_patch<T>(Lanes::row(lane, Lanes::row_slot(v)),
                                                      tile * kTile + Lanes::column(lane, v));
        asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(z[v]), "f"(z[v + 1]) : "memory");
      }
    } else {
      const uint32_t to = patch + place_in_patch<T>(lane % kTile, tile * kTile + lane / kTile * kVector);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                   "r"(make_pair<T>(z[0], z[1])), "r"(make_pair<T>(z[2], z[3])),
                   "r"(make_pair<T>(z[4], z[5])), "r"(make_pair<T>(z[6], z[7]))
                   : "memory");
    }
  }

  /// A lane takes a column.
  template <class T>
  TERCEL_DEVICE void write_by_hand(uint32_t patch, int first_row) const {
    const Matrix& to = matrix_.matrix;
    const int column = matrix_.ragged_column + lane_index();
    TERCEL_LOOP
    for (int row = 0; row < PatchMap::kRows && first_row + row < to.rows && column < to.columns; ++row)
      static_cast<T*>(to.data)[(first_row + row) * to.stride + column] =
          *static_cast<T*>(__cvta_shared_to_generic(patch + place_in_patch<T>(row, lane_index())));
  }

  uint32_t address_;
  const PatchMap& matrix_;
  bool adds_;
};

}  // namespace tercel::gpu::hopper
