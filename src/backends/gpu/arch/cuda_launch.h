#pragma once

#include "backends/gpu/runtime.h"

namespace tercel::gpu {

/// A kernel's entry point, set up for all the shared memory that a plan may ask for.
class CudaKernel {
 public:
  CudaKernel(const void* entry, int threads);

  /// Adds an entry point to those that `load_device_kernels` loads.
  static bool enlist(const void* entry);

  void launch(const Grid& grid, const void* params) const;

 private:
  const void* entry_;
  int threads_;
  bool starts_early_ = false;
};

}  // namespace tercel::gpu
