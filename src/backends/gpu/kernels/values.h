// Reading and writing numbers whose type is known only at run time.
#pragma once

#include <cstring>

#include "backends/gpu/arch/target.h"
#include "backends/gpu/layouts.h"

namespace tercel::gpu {

constexpr float kLog2E = 1.44269504F;

/// Values that move in one instruction.
template <class T, int kCount = 16 / sizeof(T)>
struct alignas(sizeof(T) * kCount) Packet {
  T at[kCount];
};

template <class To, class From>
TERCEL_DEVICE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

TERCEL_DEVICE const void* element(const void* data, DType dtype, int64_t index) {
  return static_cast<const std::byte*>(data) + index * size_of(dtype);
}

TERCEL_DEVICE void* element(void* data, DType dtype, int64_t index) {
  return static_cast<std::byte*>(data) + index * size_of(dtype);
}

TERCEL_DEVICE float widen_bits(uint16_t bits, DType dtype) {
  return dtype == DType::float16 ? to_float(bits_as<Float16>(bits)) : to_float(bits_as<BFloat16>(bits));
}

TERCEL_DEVICE uint32_t narrow_pair(float low, float high, DType dtype) {
  return dtype == DType::float16 ? make_pair<Float16>(low, high) : make_pair<BFloat16>(low, high);
}

TERCEL_DEVICE float read(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::float32) return static_cast<const float*>(data)[index];
  return widen_bits(static_cast<const uint16_t*>(data)[index], dtype);
}

TERCEL_DEVICE void write(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::float32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = static_cast<uint16_t>(narrow_pair(value, 0, dtype));
  }
}

/// Eight neighbouring values of a row.
struct Vector {
  float at[kVector];
};

TERCEL_DEVICE bool is_whole_vector(const void* address, int remaining) {
  return remaining >= kVector && reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

/// The vector that starts at column `first` of a row, with zeros from column `width` on.
TERCEL_DEVICE Vector read_vector(const void* row, DType dtype, int first, int width) {
  const void* address = element(row, dtype, first);
  Vector vector;
  if (!is_whole_vector(address, width - first)) {
    TERCEL_UNROLL
    for (int i = 0; i < kVector; ++i) vector.at[i] = first + i < width ? read(address, dtype, i) : 0;
  } else if (dtype == DType::float32) {
    const auto* packets = static_cast<const Packet<float>*>(address);
    const Packet<float> halves[] = {packets[0], packets[1]};
    vector = bits_as<Vector>(halves);
  } else {
    const auto packet = *static_cast<const Packet<uint16_t>*>(address);
    TERCEL_UNROLL
    for (int i = 0; i < kVector; ++i) vector.at[i] = widen_bits(packet.at[i], dtype);
  }
  return vector;
}

TERCEL_DEVICE void write_vector(void* row, DType dtype, int first, int width, const Vector& vector) {
  void* address = element(row, dtype, first);
  if (dtype != DType::float32 && is_whole_vector(address, width - first)) {
    Packet<uint32_t> packet;
    TERCEL_UNROLL
    for (int i = 0; i < kVector; i += 2)
      packet.at[i / 2] = narrow_pair(vector.at[i], vector.at[i + 1], dtype);
    *static_cast<Packet<uint32_t>*>(address) = packet;
  } else {
    TERCEL_UNROLL
    for (int i = 0; i < kVector; ++i) {
      if (first + i < width) write(address, dtype, i, vector.at[i]);
    }
  }
}

/// Calls `f` with a value of the 16-bit type that stores `dtype`.
template <class F>
void with_half_type(DType dtype, const F& f) {
  dtype == DType::float16 ? f(Float16{}) : f(BFloat16{});
}

}  // namespace tercel::gpu
