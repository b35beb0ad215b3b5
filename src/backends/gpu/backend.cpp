// The host side of every GPU target: it plans each op, and launches its kernels.
#include <algorithm>

#include "backends/gpu/launchers.h"
#include "backends/gpu/packing.h"
#include "backends/gpu/runtime.h"
#include "core/check.h"

namespace tercel::gpu {
namespace {

const PackedWeight& packed(const Weight* weight) {
  const auto* ours = dynamic_cast<const DeviceWeight*>(weight);
  require(ours != nullptr, "the weight was packed by another back end");
  return ours->packed;
}

/// Whether copies of 16 bytes can fetch 16-bit values that are these distances apart.
bool is_aligned(const void* data, std::initializer_list<int64_t> distances) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 &&
         std::ranges::all_of(distances, [](int64_t distance) { return distance % kVector == 0; });
}

class GpuBackend final : public Backend {
 public:
  GpuBackend() : device_(open_device()), packing_stream_(create_device_stream()) {}

 private:
  DeviceInfo info() const override { return {device_.backend, device_.name, false, device_.bandwidth}; }
  size_t free_memory() const override { return free_device_memory(); }
  std::vector<std::string> kernels() const override { return {kKernelNames.begin(), kKernelNames.end()}; }
  Buffer allocate(size_t bytes) override { return allocate_device(bytes); }
  Buffer allocate_staging(size_t bytes) override { return allocate_pinned(bytes); }
  std::unique_ptr<Stream> create_stream() override { return create_device_stream(); }

  std::unique_ptr<Weight> pack_matrix(const DenseMatrix& matrix, DType dtype) override {
    return upload(*packing_stream_, matrix, dtype);
  }
  std::unique_ptr<Weight> pack_matrix(const Int4Matrix& matrix, DType dtype) override {
    return upload(*packing_stream_, matrix, dtype);
  }

  // A workspace holds the counters and the partial results of split work, then one op's scratch.
  int64_t counter_bytes() const { return round_up(max_split_blocks(device_.multiprocessors) * 4, 256); }
  int64_t split_bytes() const {
    return counter_bytes() + max_split_blocks(device_.multiprocessors) * kMaxPartialFloats * 4;
  }

  size_t workspace_bytes(const WorkspaceLimits& limits) const override {
    return split_bytes() + std::max(limits.rows * round_up(limits.inputs, kVector) * 2,
                                    limits.sampled_rows * limits.vocabulary * 4);
  }

  std::byte* scratch(const Context& context, int64_t bytes) const {
    require(split_bytes() + bytes <= std::ssize(context.workspace),
            "the workspace has {} bytes, and the op needs {}", context.workspace.size(),
            split_bytes() + bytes);
    return context.workspace.data() + split_bytes();
  }

  SplitSpace split_space(const Context& context, const Plan& plan) const {
    if (plan.splits == 1) return {};
    std::byte* start = scratch(context, 0) - split_bytes();
    return {plan.splits, reinterpret_cast<int32_t*>(start),
            reinterpret_cast<float*>(start + counter_bytes())};
  }

  void run(const Context& context, const Embed& op) override {
    const EmbedParams params{op, packed(op.table),
                             op.position_table ? packed(op.position_table) : PackedWeight{}};
    require(params.table.format == Format::dense && params.position_table.format == Format::dense,
            "embed: a table is not dense");
    launch_embed(context.stream, params);
  }

  void run(const Context& context, const Normalize& op) override { launch_normalize(context.stream, op); }
  void run(const Context& context, const RotaryAppend& op) override {
    launch_rotary_append(context.stream, op);
  }
  void run(const Context& context, const Linear& op) override { multiply(context, {.op = op}); }

  void run_fused(const Context& context, const Linear& projection, const RotaryAppend& append) override {
    // The products finish two neighbouring outputs at a time, and never see a whole head.
    const bool by_pairs = (append.rotary.interleaved || append.rotary.size == 0) &&
                          append.shape.head_size % 2 == 0 && append.query_norm.kind == Norm::Kind::none &&
                          append.key_norm.kind == Norm::Kind::none;
    if (!by_pairs) return Backend::run_fused(context, projection, append);
    multiply(context, {.op = projection, .appends = true, .append = append});
  }

  void multiply(const Context& context, ProductParams params) {
    Linear& op = params.op;
    const int64_t rows = op.output.rows;
    params.weight = packed(op.weight);
    const Plan plan = plan_linear(device_, params.weight, rows, context.kernel);
    params.outputs = static_cast<int32_t>(op.weight->outputs());
    params.strips_per_block = plan.strips_per_block;
    params.split = split_space(context, plan);
    params.input_is_ready = op.input.dtype == params.weight.dtype && !op.rows &&
                            op.norm.kind == Norm::Kind::none &&
                            is_aligned(op.input.data, {op.input.stride, op.input.columns});
    if (plan.kernel == Kernel::few_rows) return launch_few_rows(context.stream, plan, params);

    if (!params.input_is_ready) {
      const int64_t stride = round_up(op.input.columns, kVector);
      const Matrix ready{scratch(context, rows * stride * 2), params.weight.dtype, rows, stride, stride};
      launch_normalize(context.stream, {op.input, op.rows, op.norm, ready});
      op.input = ready;
    }
    launch_tiled(context.stream, plan, params);
  }

  void run(const Context& context, const Attention& op) override {
    require(op.shape.head_size % kVector == 0,
            "attention: the head size is {}, and a GPU needs a multiple of 8", op.shape.head_size);
    for (const Heads& heads : {op.queries, op.keys, op.values, op.output}) {
      require(heads.dtype == op.queries.dtype && heads.dtype != DType::float32,
              "attention: a tensor is {}, and a GPU needs all in float16 or all in bfloat16",
              name_of(heads.dtype));
      require(is_aligned(heads.data, {heads.outer, heads.token, heads.head}),
              "attention: a GPU needs every head to start at a multiple of 16 bytes");
    }
    const Plan plan = plan_attention(device_, op, context.kernel);
    const auto launch = plan.kernel == Kernel::split_keys ? launch_split_keys : launch_query_tiles;
    launch(context.stream, plan, {op, split_space(context, plan)});
  }

  void run(const Context& context, const Sample& op) override {
    std::byte* scores = scratch(context, op.logits.rows * op.logits.columns * 4);
    launch_sample(context.stream, {op, reinterpret_cast<float*>(scores)});
  }

  Device device_;
  std::unique_ptr<Stream> packing_stream_;
};

}  // namespace
}  // namespace tercel::gpu

/// The one symbol that the module exports. The caller owns the result.
extern "C" [[gnu::visibility("default")]] tercel::Backend* tercel_create_backend() {
  return new tercel::gpu::GpuBackend;
}
