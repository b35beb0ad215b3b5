#pragma once

#include <cstddef>

#include "core/arithmetic.h"
#include "tercel/ops.h"

namespace tercel {

/// Hands out arrays from one piece of memory, in turn.
class Carver {
 public:
  static constexpr int64_t kAlignment = 256;

  /// What `carve(carver)` takes. Its arrays are null.
  template <class Carve>
  static int64_t bytes_for(const Carve& carve) {
    Carver counter(nullptr);
    carve(counter);
    return counter.taken_;
  }
  /// What `matrix` takes.
  static int64_t bytes_for(DType dtype, int64_t rows, int64_t columns) {
    return round_up(rows * columns * size_of(dtype), kAlignment);
  }

  explicit Carver(std::byte* memory) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    std::byte* start = memory_ ? memory_ + taken_ : nullptr;
    taken_ += round_up(count * int64_t{sizeof(T)}, kAlignment);
    return reinterpret_cast<T*>(start);
  }

  Matrix matrix(DType dtype, int64_t rows, int64_t columns) {
    return {take<std::byte>(rows * columns * size_of(dtype)), dtype, rows, columns, columns};
  }

 private:
  std::byte* memory_;
  int64_t taken_ = 0;
};

}  // namespace tercel
