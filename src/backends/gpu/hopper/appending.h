// The epilogue of a QKV GEMM, which rotates queries and keys, and stores keys and values in the cache. It
// gives the bits of `Epilogue`, but a thread here has many rows, so it works out all else beforehand.
#pragma once

#include <cuda_fp8.h>

#include "backends/gpu/kernels/epilogue.h"

namespace tercel::gpu::hopper {

/// For four neighbouring outputs of a GEMM that `appends_simply`.
template <class T>
class Appender {
 public:
  TERCEL_DEVICE Appender(const ProductParams& params, int output) : params_(params), output_(output) {
    const RotaryAppend& op = params.append;
    const int head = output / params.head_size;
    const int channel = output - head * op.shape.head_size;
    const int kv_head = head - op.shape.query_heads;  // the keys', then the values'
    const bool is_value = kv_head >= op.shape.kv_heads;
    const Heads& cache = is_value ? op.value_cache : op.key_cache;
    is_query_ = kv_head < 0;
    angle_ = !is_value && channel < op.rotary.size ? channel / 2 : -1;
    factor_ = is_query_ ? 1 : fast_reciprocal(cache.scale);
    const int64_t in_cache = (is_value ? kv_head - op.shape.kv_heads : kv_head) * cache.head + channel;
    start_ = is_query_ ? static_cast<std::byte*>(params.op.output.data) + output * sizeof(T)
                       : static_cast<std::byte*>(cache.data) + in_cache * size_of(cache.dtype);
  }

  /// Finishes `kAtOnce` rows that are `kApart`, as far as they come before `end`. `total(row)` gives the
  /// sums.
  template <int kAtOnce, int kApart, class Total>
  TERCEL_DEVICE void finish(int first, int end, const Total& total) const {
    const RotaryAppend& op = params_.append;
    const int32_t* own_slots = op.slots + first;
    const int32_t* own_positions = op.positions + first;
    int32_t slots[kAtOnce];
    int32_t positions[kAtOnce];
    TERCEL_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const bool exists = i * kApart < end - first;
      slots[i] = !exists ? -1 : is_query_ ? first + i * kApart : own_slots[i * kApart];
      positions[i] = exists && angle_ >= 0 ? own_positions[i * kApart] : 0;
    }
    Epilogue::Values turns[kAtOnce];
    TERCEL_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t entry = positions[i] * op.rotary.stride + angle_;
      const float* cosines = static_cast<const float*>(op.rotary.cosines) + entry;
      const float* sines = static_cast<const float*>(op.rotary.sines) + entry;
      turns[i] = angle_ >= 0 ? Epilogue::Values{cosines[0], cosines[1], sines[0], sines[1]}
                             : Epilogue::Values{1, 1, 0, 0};
    }
    TERCEL_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (slots[i] < 0) continue;
      Epilogue::Values y = Epilogue::in_full(params_, total(first + i * kApart));
      if (params_.op.addend.data) add_addend(first + i * kApart, y);
      TERCEL_UNROLL
      for (float& factor : turns[i].at) factor *= factor_;
      write(slots[i], Epilogue::rotate(y, turns[i]));
    }
  }

 private:
  TERCEL_DEVICE void add_addend(int row, Epilogue::Values& y) const {
    const Matrix& addend = params_.op.addend;
    const Epilogue::Values more = read_vector<Epilogue::kWidth>(
        static_cast<const T*>(addend.data) + row * addend.stride + output_, dtype_of<T>(), kWhole);
    TERCEL_UNROLL
    for (int i = 0; i < Epilogue::kWidth; ++i) y.at[i] += more.at[i];
  }

  /// A query's slot is its row.
  TERCEL_DEVICE void write(int32_t slot, const Epilogue::Values& y) const {
    const Heads& cache = params_.append.key_cache;
    const int32_t size = params_.append.pages.size;
    const int64_t offset = is_query_ ? slot * params_.op.output.stride
                                     : offset_in(cache, slot >> log2_of_power(size), slot & (size - 1), 0);
    if (!is_query_ && cache.dtype == DType::float8) {
      *reinterpret_cast<__nv_fp8x4_e4m3*>(start_ + offset) =
          __nv_fp8x4_e4m3(float4{y.at[0], y.at[1], y.at[2], y.at[3]});
    } else {
      write_vector(start_ + offset * sizeof(T), dtype_of<T>(), kWhole, y);
    }
  }

  const ProductParams& params_;
  int output_;
  bool is_query_;
  int angle_;  ///< the first pair's place in the rotary tables, or -1 if it is not rotated
  float factor_;
  std::byte* start_;
};

}  // namespace tercel::gpu::hopper
