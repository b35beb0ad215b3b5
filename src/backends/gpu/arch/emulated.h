// The target of the emulator, with the lane map that TERCEL_EMULATED_LANES names. See sm80.h for meanings.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "backends/gpu/arch/emulator.h"
#include "backends/gpu/arch/lane_maps.h"
#include "core/float16.h"

#define TERCEL_DEVICE inline
#define TERCEL_UNROLL
#define TERCEL_LOOP

namespace tercel::gpu {

using Lanes = TERCEL_EMULATED_LANES;
template <class T>
using Operand = OperandOf<Lanes, T>;
using Sums = SumsOf<Lanes>;

using emulator::await_predecessor;
using emulator::block_index;
using emulator::commit_copies;
using emulator::shared_memory;
using emulator::sync_block;
using emulator::sync_warp;
using emulator::thread_index;

inline void await_predecessor_only() { await_predecessor(); }
inline void release_successor() {}

inline int lane_index() { return thread_index() % Lanes::kCount; }
inline int warp_index() { return thread_index() / Lanes::kCount; }

inline int uniform(int value) { return value; }
inline int settle(int value) { return value; }

inline uint32_t shuffle(uint32_t word, int lane) {
  auto* words = static_cast<uint32_t*>(emulator::next_exchange());
  words[lane_index()] = word;
  sync_warp();
  return words[lane];
}

inline uint32_t shuffle_xor(uint32_t word, int mask) { return shuffle(word, lane_index() ^ mask); }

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

constexpr bool kHasBulkCopies = std::is_same_v<Lanes, NvidiaLanes>;

class BulkCopy {
 public:
  void init() {
    if (lane_index() == 0) *this = {};
  }

  /// It spoils the target at once, and leaves the source's address there.
  void start(void* to, const void* from, int bytes) {
    if (lane_index() != 0) return;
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

inline void prefetch(const void* start, int bytes = 1) {
  static_cast<void>(static_cast<const volatile char*>(start)[bytes - 1]);
}
inline void touch(const int32_t* word) { prefetch(word); }
inline int32_t increment_in_order(int32_t* counter) { return (*counter)++; }
inline void increment_shared(int32_t* counter) { ++*counter; }

template <class T>
float to_float(T value) {
  return static_cast<float>(value);
}

template <class T>
uint32_t make_pair(float low, float high) {
  return T(low).bits | uint32_t{T(high).bits} << 16;
}

template <class T>
float half_of(uint32_t pair, int which) {
  return to_float(std::bit_cast<T>(static_cast<uint16_t>(pair >> 16 * which)));
}

template <class T>
uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return make_pair<T>(half_of<T>(a, 0) * half_of<T>(b, 0), half_of<T>(a, 1) * half_of<T>(b, 1));
}

template <class T>
uint32_t add_pairs(uint32_t a, uint32_t b) {
  return make_pair<T>(half_of<T>(a, 0) + half_of<T>(b, 0), half_of<T>(a, 1) + half_of<T>(b, 1));
}

template <class T>
uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return add_pairs<T>(a, b ^ 0x80008000);
}

inline uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) { return (word & mask) | bits; }
inline float fast_exp2(float x) { return std::exp2(x); }
inline float fast_log2(float x) { return std::log2(x); }
inline float fast_rsqrt(float x) { return 1 / std::sqrt(x); }
inline float fast_reciprocal(float x) { return 1 / x; }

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
Operand<T> load_x(const T* tile, int stride) {
  return gather(tile, stride, x_coordinate, [&](Coordinate at) { return at.row * stride + at.column; });
}

template <class T>
Operand<T> load_y(const T* tile, int stride, int rows = 16) {
  return gather(tile, stride, Lanes::y,
                [&](Coordinate at) { return std::min(at.row, rows - 1) * stride + at.column; });
}

template <class T>
struct FewOperands {
  void load(int column, Operand<T> (&y)[2]) const {
    for (int t = 0; t < 2; ++t) y[t] = load_y(data + column + 16 * t, stride, rows);
  }

  const T* data;
  int stride;
  int rows;
};

template <class T>
Operand<T> load_y_transposed(const T* tile, int stride) {
  return gather(tile, stride, Lanes::y, [&](Coordinate at) { return at.column * stride + at.row; });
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

template <class Kernel>
void launch(const Grid& grid, const typename Kernel::Params& params) {
  static_assert(Kernel::kBlocksPerProcessor > 0);
  emulator::run(grid, Kernel::kThreads, Lanes::kCount, [&] { Kernel::run(params); });
}

}  // namespace tercel::gpu
