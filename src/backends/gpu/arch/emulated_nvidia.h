// NVIDIA's instructions, for the emulator. See sm80.h for meanings.
#pragma once

namespace tercel::gpu {

using emulator::commit_copies;

inline void copy_async(void* to, const void* from, bool valid) {
  emulator::copy_async(to, valid ? from : nullptr);
}
inline void stream_async(void* to, const void* from, bool valid) { copy_async(to, from, valid); }
inline void stream_async_if(bool condition, void* to, const void* from) {
  if (condition) copy_async(to, from, true);
}

template <int kPending>
void await_copies() {
  emulator::await_copies(kPending);
}

constexpr bool kHasBulkCopies = true;

class BulkCopy {
 public:
  void init() {
    if (lane_index() == 0) *this = {};
  }

  /// It spoils the target at once, and leaves the source's address there.
  void start_if(bool wanted, void* to, const void* from, int bytes) {
    if (!wanted || lane_index() != 0) return;
    emulator::require_alignment(to);
    emulator::require_alignment(from);
    std::memcpy(std::memset(to, 0xff, bytes), &from, sizeof from);
    offset_ = static_cast<int32_t>(static_cast<std::byte*>(to) - shared_memory());
    bytes_ = static_cast<int16_t>(bytes);
  }

  void await(uint32_t parity) {
    if (lane_index() == 0 && parity == parity_) {
      const void* from = nullptr;
      std::memcpy(&from, shared_memory() + offset_, sizeof from);
      std::memcpy(shared_memory() + offset_, from, bytes_);
      parity_ ^= 1;
    }
    sync_warp();
  }

 private:
  int32_t offset_ = 0;
  int16_t bytes_ = 0;
  uint16_t parity_ = 0;
};

constexpr Coordinate x_coordinate(int lane, int value) {
  return {Lanes::row(lane, Lanes::row_slot(value)), Lanes::column(lane, value)};
}

/// Fills an operand with tile[offset(coordinate)] for each coordinate that `map` gives this lane.
template <class T, class Offset>
Operand<T> gather(const T* tile, int stride, Coordinate (*map)(int, int), const Offset& offset) {
  emulator::require_alignment(tile);
  emulator::require_alignment(tile + stride);
  const int lane = lane_index();
  Operand<T> operand{};
  for (int value = 0; value < Lanes::kValues; ++value) {
    operand.pairs[value / 2] |= uint32_t{tile[offset(map(lane, value))].bits} << value % 2 * 16;
  }
  return operand;
}

template <class T>
Operand<T> load_x(const T* tile, int stride, int column) {
  return gather(tile + column, stride, x_coordinate,
                [&](Coordinate at) { return at.row * stride + at.column; });
}

template <class T>
Operand<T> load_y(const T* tile, int stride, int column, int rows = 16) {
  return gather(tile + column, stride, Lanes::y,
                [&](Coordinate at) { return std::min(at.row, rows - 1) * stride + at.column; });
}

template <class T>
struct FewOperands {
  void load(int chunk_start, int column, Operand<T> (&y)[2]) const {
    for (int t = 0; t < 2; ++t) y[t] = load_y(data, stride, chunk_start + column + 16 * t, rows);
  }

  const T* data;
  int stride;
  int rows;
};

template <class T>
void load_y_transposed(const T* tile, int stride, int column, Operand<T> (&y)[1]) {
  y[0] = gather(tile + column, stride, Lanes::y, [&](Coordinate at) { return at.column * stride + at.row; });
}

template <class T>
void multiply(Sums& z, const Operand<T>& x, const Operand<T>& y) {
  struct Tiles {
    float x[16][16];
    float y[16][16];
  };
  static_assert(sizeof(Tiles) <= emulator::kExchangeBytes);
  Tiles& tiles = *static_cast<Tiles*>(emulator::next_exchange());
  const int lane = lane_index();
  for (int value = 0; value < Lanes::kValues; ++value) {
    const Coordinate in_x = x_coordinate(lane, value);
    const Coordinate in_y = Lanes::y(lane, value);
    tiles.x[in_x.row][in_x.column] = half_of<T>(x.pairs[value / 2], value % 2);
    tiles.y[in_y.row][in_y.column] = half_of<T>(y.pairs[value / 2], value % 2);
  }
  sync_warp();
  for (int value = 0; value < Lanes::kValues; ++value) {
    const auto [i, j] = x_coordinate(lane, value);
    float sum = z.values[value];
    for (int k = 0; k < 16; ++k) sum += tiles.x[i][k] * tiles.y[j][k];
    z.values[value] = sum;
  }
}

template <class T>
void multiply_few(Sums& z, const Operand<T>& x, const Operand<T>& y) {
  multiply(z, x, y);
  for (int value = 0; value < Lanes::kValues; ++value) {
    if (Lanes::column(lane_index(), value) >= 8) z.values[value] = NAN;
  }
}

}  // namespace tercel::gpu

#include "backends/gpu/arch/nvidia_memory.h"
