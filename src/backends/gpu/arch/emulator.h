// Runs kernels on the host, one fibre for each lane. It is stricter than hardware: shared memory starts as
// NaN, an asynchronous copy spoils its target at once and arrives only when awaited, and each warp runs as
// far ahead of the others as the barriers allow.
#pragma once

#include <cstddef>
#include <functional>

#include "backends/gpu/runtime.h"

namespace tercel::gpu::emulator {

/// Runs `kernel` on every thread of every block. Throws `DeviceError` if it breaks a rule of the device.
void run(const Grid& grid, int threads, int lanes, int64_t most_shared_bytes,
         const std::function<void()>& kernel);

// The rest are for the running thread to call.

int block_index();
int block_count();
int thread_index();
std::byte* shared_memory();

void sync_block();
void sync_warp();
void await_predecessor();

/// Memory in which a warp's lanes leave values for each other before one `sync_warp`.
constexpr size_t kExchangeBytes = 2048;
void* next_exchange();

/// A null `from` copies zeros.
void copy_async(void* to, const void* from);
void commit_copies();
void await_copies(int pending);

void require_alignment(const void* address);
/// Fails the kernel.
void report(const char* fault);

/// For counting bank conflicts. All a warp's lanes note each instruction, with null if they sit it out.
void note_access(const void* shared, int bytes, bool is_write);

/// For tests of the tests: the matrix, 'A', 'B' or 'D', whose map TERCEL_EMULATED_WRONG_MAP asks to be wrong.
char planted_map();

}  // namespace tercel::gpu::emulator
