#pragma once

/// Marks a function that both host code and GPU kernels call.
#if defined(__CUDACC__) || defined(__HIP__)
#define TERCEL_PORTABLE __attribute__((host)) __attribute__((device)) inline
#else
#define TERCEL_PORTABLE inline
#endif

namespace tercel {

TERCEL_PORTABLE int log2_of_power(int power_of_two) {
#if defined(__CUDA_ARCH__)
  return __ffs(power_of_two) - 1;
#else
  return __builtin_ctz(power_of_two);
#endif
}

}  // namespace tercel
