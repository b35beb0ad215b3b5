// Rounds a GEMM's inputs to FP8. A block brings one row to shared memory in 16 bits, normed as for any other
// GEMM, and takes its scales from there.
#include <cuda_fp8.h>

#include "backends/gpu/kernels/norm.h"

namespace tercel::gpu::hopper {
namespace {

template <class T>
struct RoundRows {
  using Params = RoundParams;
  using Run = Packet<uint32_t, kTile / 2>;  // 16 values
  static constexpr int kThreads = kMostNormWarps * kLanes;
  static constexpr int kBlocksPerProcessor = 4;
  static constexpr int kGroupRuns = InputRounding::kGroup / kTile;
  static constexpr int kRowOffset = 2 * Moments::kScratchBytes;  // after the scratch of two reductions

  TERCEL_DEVICE static void run(const Params& params) {
    const RoundedRows& rounded = params.rounded;
    const int runs = rounded.width / kTile;
    stage(params);
    sync_block();

    const InputRounding::Scale kind = params.rounding.scale;
    uint32_t in_row = 0;
    if (kind == InputRounding::Scale::token) {
      for (int run = thread_index(); run < runs; run += kThreads)
        in_row = max(in_row, largest_in(row()[run]));
      in_row = Team{kMostNormWarps, shared_memory() + Moments::kScratchBytes}.reduce(in_row, Larger{});
    }
    float scale = params.rounding.fixed;
    float inverse = 1 / scale;
    if (kind == InputRounding::Scale::token) fit(in_row, scale, inverse);
    TERCEL_LOOP
    for (int run = thread_index(); run < round_up(runs, kLanes); run += kThreads) {
      const Run values = run < runs ? row()[run] : Run{};
      if (kind == InputRounding::Scale::group)
        fit(reduce_lanes<kGroupRuns - 1>(largest_in(values), Larger{}), scale, inverse);
      if (run >= runs) continue;
      reinterpret_cast<Packet<uint32_t>*>(rounded.codes)[int64_t{block_index()} * runs + run] =
          codes_of(values, inverse);
      if (rounded.vary ? run % kGroupRuns == 0 : run == 0)
        rounded.scales[int64_t{run / kGroupRuns} * rounded.stride + block_index()] = scale;
    }
  }

  struct Larger {
    TERCEL_DEVICE uint32_t operator()(uint32_t a, uint32_t b) const { return max(a, b); }
  };

  TERCEL_DEVICE static Run* row() { return reinterpret_cast<Run*>(shared_memory() + kRowOffset); }

  TERCEL_DEVICE static void stage(const Params& params) {
    NormalizeParams staging = params.staging;
    Normalize& op = staging.op;
    const int width = static_cast<int>(op.input.columns);
    const Team team{norm_warps(width, kLanes), shared_memory()};
    const NormRow::Held<4> weights(op.norm.weight, staging.is_plain && team.index() == 0 ? width : 0, team);
    await_predecessor();
    const int64_t source = op.rows ? op.rows[block_index()] : block_index();
    op.input.data = element(op.input.data, op.input.dtype, source * op.input.stride);
    op.rows = nullptr;
    op.output = {row(), dtype_of<T>(), 1, params.rounded.width};
    if (params.is_ready) {
      TERCEL_LOOP
      for (int k = thread_index() * kVector; k < params.rounded.width; k += kThreads * kVector)
        stream_async(reinterpret_cast<T*>(row()) + k, static_cast<const T*>(op.input.data) + k, k < width);
      commit_copies();
      return await_copies<0>();
    }
    const NormRow normed(staging, team.index(), team);
    staging.is_plain ? normed.normalize_plain(weights) : normed.normalize();
  }

  /// The bits of the largest magnitude. As integers, those of NaN are above all others, so it is never lost.
  TERCEL_DEVICE static uint32_t largest_in(const Run& run) {
    uint32_t pair = 0;
    TERCEL_UNROLL
    for (const uint32_t each : run.at) pair = __vmaxu2(pair, each & 0x7fff7fff);
    return max(pair >> 16, pair & 0xffff);
  }

  TERCEL_DEVICE static void fit(uint32_t largest_bits, float& scale, float& inverse) {
    constexpr float kLeast = 0x1p-60F;  // so that zeros have a scale too
    const float largest = to_float(bits_as<T>(static_cast<uint16_t>(largest_bits)));
    scale = (largest < kLeast ? kLeast : largest) * (1 / Float8::kLargest);
    inverse = 1 / scale;
  }

  /// In the order of `RoundedRows`. Values that are too large for a fixed scale become the largest code.
  TERCEL_DEVICE static Packet<uint32_t> codes_of(const Run& run, float inverse) {
    const auto value = [&](int i) {
      return to_float(bits_as<T>(static_cast<uint16_t>(run.at[i / 2] >> i % 2 * 16))) * inverse;
    };
    Packet<uint16_t> pairs;
    TERCEL_UNROLL
    for (int i = 0; i < kVector; ++i)
      pairs.at[i] = __nv_cvt_float2_to_fp8x2({value(i), value(i + kVector)}, __NV_SATFINITE, __NV_E4M3);
    return bits_as<Packet<uint32_t>>(pairs);
  }
};

}  // namespace
}  // namespace tercel::gpu::hopper

namespace tercel::gpu {

void launch_round_rows(Stream* stream, const RoundParams& params) {
  const Matrix& output = params.staging.op.output;
  with_half_type(output.dtype, [&]<class T>(T) {
    using Kernel = hopper::RoundRows<T>;
    launch<Kernel>({stream, output.rows, Kernel::kRowOffset + params.rounded.width * 2}, params);
  });
}

}  // namespace tercel::gpu
