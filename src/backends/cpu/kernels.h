// The CPU's kernels. Those with SIMD code choose their instruction set when they are first called.
#pragma once

#include <span>

#include "backends/cpu/thread_pool.h"
#include "core/adapter_ops.h"
#include "core/model_ops.h"
#include "tercel/backend.h"

namespace tercel::cpu {

void apply(const Norm& norm, std::span<float> row);
void embed(ThreadPool& pool, const Embed& op, float* scratch);
/// The output must be float32.
void normalize(ThreadPool& pool, const Normalize& op);
void pool_rows(ThreadPool& pool, const Pool& op);
void rotary_append(ThreadPool& pool, const RotaryAppend& op);

/// `scratch` has `linear_scratch` floats. The options say how the input may be rounded.
void linear(ThreadPool& pool, const Linear& op, const BackendOptions& options, std::span<float> scratch);
int64_t linear_scratch(const ThreadPool& pool, int64_t rows, int64_t inputs);

/// `scratch` has room for the rows of all the tiles, each as long as the largest rank.
void adapt(ThreadPool& pool, const Adapt& op, float* scratch);

void combine(ThreadPool& pool, const Combine& op);

void attention(ThreadPool& pool, const Attention& op);

/// `scratch` has room for twice the logits.
void sample(ThreadPool& pool, const Sample& op, float* scratch);

}  // namespace tercel::cpu
