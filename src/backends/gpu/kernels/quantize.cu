// Rounding to 4 bits and back. A thread takes one group of one output.
#include "backends/gpu/kernels/collectives.h"
#include "backends/gpu/launchers.h"
#include "core/int4_rules.h"

namespace tercel::gpu {
namespace {

template <class Op>
struct EachGroup {
  using Params = Op;
  static constexpr int kThreads = 4 * kLanes;
  static constexpr int kBlocksPerProcessor = 4;

  TERCEL_DEVICE static void run(const Op& op) {
    await_predecessor();
    const int64_t entry = int64_t{block_index()} * kThreads + thread_index();
    if (entry >= WeightGroup::count(op.weights, op.quantized)) return;
    const WeightGroup group(op.weights, op.quantized, entry);
    if constexpr (std::is_same_v<Op, Quantize>) {
      group.quantize(
          op, [&](int64_t i) { return read(op.weights.data, op.weights.dtype, i); },
          [](float value) {
            return widen_bits(static_cast<uint16_t>(make_pair<Float16>(value, 0)), DType::float16);
          });
    } else {
      group.dequantize(op,
                       [&](int64_t i, float value) { write(op.weights.data, op.weights.dtype, i, value); });
    }
  }

  static void start(Stream* stream, const Op& op) {
    launch<EachGroup>({stream, ceil_div(WeightGroup::count(op.weights, op.quantized), kThreads)}, op);
  }
};

}  // namespace

void launch_quantize(Stream* stream, const Quantize& op) { EachGroup<Quantize>::start(stream, op); }
void launch_dequantize(Stream* stream, const Dequantize& op) { EachGroup<Dequantize>::start(stream, op); }

}  // namespace tercel::gpu
