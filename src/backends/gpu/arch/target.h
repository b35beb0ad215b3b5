// Everything that kernels know of the machine they run on. Each target's header defines the same names;
// nvidia.h and the headers that it includes say what they mean.
//
// A kernel is a struct with `Params`, `kThreads`, `kBlocksPerProcessor` and `static void run(const Params&)`,
// and with `kSharedBytes` if it has any shared memory.
// It may start before the kernel ahead of it has finished, so until it has called `await_predecessor` it
// may read nothing but weights, and write nothing but shared memory. A kernel lets the next one start before
// then only on a promise in its op, such as `feeds_next`. Without one, only the kernel just ahead can still
// be running.
#pragma once

#if defined(__CUDACC__)
#include "backends/gpu/arch/nvidia.h"
#elif defined(__HIP__)
#include "backends/gpu/arch/amd.h"
#else
#include "backends/gpu/arch/emulated.h"
#endif
