// The CPU's kernels. Those with SIMD code choose their instruction set when they are first called.
#pragma once

#include <span>

#include "backends/cpu/thread_pool.h"
#include "tercel/attention.h"

namespace tercel::cpu {

void embed(ThreadPool& pool, const Embed& op, float* scratch);
/// The output must be float32.
void normalize(ThreadPool& pool, const Normalize& op);
void pool_rows(ThreadPool& pool, const Pool& op);
void rotary_append(ThreadPool& pool, const RotaryAppend& op);

/// The op's own input is ignored for `input`: float32 rows, normed, and padded with zeros to `kInputStep`.
void linear(ThreadPool& pool, const Linear& op, const Matrix& input);

void combine(ThreadPool& pool, const Combine& op);

void attention(ThreadPool& pool, const Attention& op);

/// `scratch` has room for twice the logits.
void sample(ThreadPool& pool, const Sample& op, float* scratch);

}  // namespace tercel::cpu
