#pragma once

#include <bit>
#include <cstdint>

namespace tercel {

template <class T, class U>
constexpr T ceil_div(T value, U divisor) {
  return static_cast<T>((value + divisor - 1) / divisor);
}

template <class T, class U>
constexpr T round_up(T value, U multiple) {
  return static_cast<T>(ceil_div(value, multiple) * multiple);
}

/// Divides any int32 that is not negative, in two instructions. A GPU's own division takes twenty.
class Divisor {
 public:
  constexpr Divisor(int32_t value = 1)
      : value_(value),
        shift_(31 + static_cast<int32_t>(std::bit_width(static_cast<uint32_t>(value - 1)))),
        factor_(static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, value))) {}

  constexpr int32_t value() const { return value_; }
  friend constexpr int32_t operator/(int32_t n, const Divisor& d) {
    return static_cast<int32_t>(uint64_t{static_cast<uint32_t>(n)} * d.factor_ >> d.shift_);
  }
  friend constexpr int32_t operator%(int32_t n, const Divisor& d) { return n - n / d * d.value_; }

 private:
  int32_t value_;
  int32_t shift_;
  uint32_t factor_;
};

}  // namespace tercel
