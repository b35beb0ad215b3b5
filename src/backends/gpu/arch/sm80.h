// NVIDIA, from Ampere on.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "backends/gpu/arch/cuda_launch.h"
#include "backends/gpu/arch/lane_maps.h"
#include "core/float16.h"

#define TERCEL_DEVICE __device__ __forceinline__
#define TERCEL_UNROLL _Pragma("unroll")

namespace tercel::gpu {

using Lanes = NvidiaLanes;
template <class T>
using Operand = OperandOf<Lanes, T>;
using Sums = SumsOf<Lanes>;

// ---- Threads

TERCEL_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
TERCEL_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
TERCEL_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % Lanes::kCount); }
TERCEL_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / Lanes::kCount); }

TERCEL_DEVICE void sync_block() { __syncthreads(); }
TERCEL_DEVICE void sync_warp() { __syncwarp(); }

TERCEL_DEVICE uint32_t shuffle(uint32_t word, int lane) { return __shfl_sync(~0U, word, lane); }
/// The word of the lane whose index differs from this one's by `mask`.
TERCEL_DEVICE uint32_t shuffle_xor(uint32_t word, int mask) { return __shfl_xor_sync(~0U, word, mask); }

/// Blocks until the previous kernel has finished, and then lets the next one start.
TERCEL_DEVICE void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// ---- Memory

TERCEL_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte dynamic_shared[];
  return dynamic_shared;
}

TERCEL_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Starts to copy 16 bytes to shared memory, or to zero them if `valid` is false.
TERCEL_DEVICE void copy_async(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

/// Likewise, for data whose neighbours will be wanted next.
TERCEL_DEVICE void stream_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

/// Closes a group of this thread's copies.
TERCEL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Blocks until all but this thread's newest `kPending` groups have arrived.
template <int kPending>
TERCEL_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// A hint to bring an address into the device's last-level cache.
TERCEL_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// Returns the old value. Other blocks see what this one wrote before, and this one sees what they did.
TERCEL_DEVICE int32_t increment_in_order(int32_t* counter) {
  int32_t old = 0;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(old) : "l"(counter) : "memory");
  return old;
}

TERCEL_DEVICE void increment_shared(int32_t* counter) { atomicAdd(counter, 1); }

// ---- Numbers

template <class T>
using NativePair = std::conditional_t<std::is_same_v<T, Float16>, __half2, __nv_bfloat162>;

template <class T>
TERCEL_DEVICE NativePair<T> native(uint32_t pair) {
  return reinterpret_cast<const NativePair<T>&>(pair);
}

template <class Pair>
TERCEL_DEVICE uint32_t bits_of(Pair pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

TERCEL_DEVICE float to_float(Float16 value) { return __half2float(__ushort_as_half(value.bits)); }
TERCEL_DEVICE float to_float(BFloat16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }

template <class T>
TERCEL_DEVICE uint32_t make_pair(float low, float high) {
  if constexpr (std::is_same_v<T, Float16>) {
    return bits_of(__floats2half2_rn(low, high));
  } else {
    return bits_of(__floats2bfloat162_rn(low, high));
  }
}

template <class T>
TERCEL_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return bits_of(__hmul2(native<T>(a), native<T>(b)));
}

/// a * b + c
template <class T>
TERCEL_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  return bits_of(__hfma2(native<T>(a), native<T>(b), native<T>(c)));
}

/// (word & mask) | bits, which the compiler would not make one instruction.
TERCEL_DEVICE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
  uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

TERCEL_DEVICE float fast_exp2(float x) {
  float result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

TERCEL_DEVICE float fast_log2(float x) { return __log2f(x); }

TERCEL_DEVICE float fast_reciprocal(float x) {
  float result = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// ---- Tiles. Loads read shared memory whose rows start at multiples of 16 bytes.

template <class T>
TERCEL_DEVICE Operand<T> load_matrices(const T* row) {
  Operand<T> tile;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tile.pairs[0]), "=r"(tile.pairs[1]), "=r"(tile.pairs[2]), "=r"(tile.pairs[3])
               : "r"(shared_address(row))
               : "memory");
  return tile;
}

/// X[i][k] = tile[i * stride + k]
template <class T>
TERCEL_DEVICE Operand<T> load_x(const T* tile, int stride) {
  return load_matrices(tile + lane_index() % 16 * stride + lane_index() / 16 * 8);
}

/// Y[j][k] = tile[j * stride + k]
template <class T>
TERCEL_DEVICE Operand<T> load_y(const T* tile, int stride) {
  return load_matrices(tile + (lane_index() / 16 * 8 + lane_index() % 8) * stride + lane_index() / 8 % 2 * 8);
}

/// Y[j][k] = tile[k * stride + j]
template <class T>
TERCEL_DEVICE Operand<T> load_y_transposed(const T* tile, int stride) {
  Operand<T> y;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(y.pairs[0]), "=r"(y.pairs[1]), "=r"(y.pairs[2]), "=r"(y.pairs[3])
               : "r"(shared_address(tile + lane_index() % 16 * stride + lane_index() / 16 * 8))
               : "memory");
  return y;
}

/// `load_y` of only the first `rows`, which are 8 at most, for `multiply_few`.
template <class T>
TERCEL_DEVICE Operand<T> load_few(const T* tile, int stride, int rows) {
  Operand<T> y{};
  asm volatile(
      "ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
      : "=r"(y.pairs[0]), "=r"(y.pairs[1])
      : "r"(shared_address(tile + min(lane_index() % 8, rows - 1) * stride + lane_index() / 8 % 2 * 8))
      : "memory");
  return y;
}

template <class T>
TERCEL_DEVICE void mma_m16n8k16(float* z, const Operand<T>& x, const uint32_t* y) {
#define TERCEL_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(z[0]), "+f"(z[1]), "+f"(z[2]), "+f"(z[3])                       \
      : "r"(x.pairs[0]), "r"(x.pairs[1]), "r"(x.pairs[2]), "r"(x.pairs[3]), "r"(y[0]), "r"(y[1]))
  if constexpr (std::is_same_v<T, Float16>) {
    TERCEL_MMA("f16");
  } else {
    TERCEL_MMA("bf16");
  }
#undef TERCEL_MMA
}

/// Z[i][j] += sum over k of X[i][k] * Y[j][k]
template <class T>
TERCEL_DEVICE void multiply(Sums& z, const Operand<T>& x, const Operand<T>& y) {
  mma_m16n8k16(z.values, x, y.pairs);
  mma_m16n8k16(z.values + 4, x, y.pairs + 2);
}

/// Likewise, but only the columns j that `load_few` read mean anything.
template <class T>
TERCEL_DEVICE void multiply_few(Sums& z, const Operand<T>& x, const Operand<T>& y) {
  mma_m16n8k16(z.values, x, y.pairs);
}

// ---- Launching

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocksPerProcessor)
    entry(const __grid_constant__ typename Kernel::Params params) {
  Kernel::run(params);
}

template <class Kernel>
void launch(const Grid& grid, const typename Kernel::Params& params) {
  static const CudaKernel kernel(reinterpret_cast<const void*>(&entry<Kernel>), Kernel::kThreads);
  kernel.launch(grid, &params);
}

}  // namespace tercel::gpu
