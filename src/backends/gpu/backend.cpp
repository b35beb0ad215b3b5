// The host side of every GPU target: it plans each op, and launches its kernels.
#include <algorithm>
#include <bit>

#include "backends/gpu/launchers.h"
#include "backends/gpu/packing.h"
#include "backends/gpu/probing.h"
#include "backends/gpu/runtime.h"
#include "backends/lane_probe.h"
#include "core/check.h"
#include "core/stacked_weight.h"

namespace tercel::gpu {
namespace {

const PackedWeight& packed(const Weight* weight) {
  const auto* ours = dynamic_cast<const DeviceWeight*>(weight);
  require(ours != nullptr, "the weight was packed by another back end");
  return ours->packed;
}

/// A product finishes a few neighbouring outputs at a time, so it never sees a whole head, and it trusts its
/// indices.
bool suits_epilogue(const RotaryAppend& op) {
  constexpr int kAtOnce = ProductParams::kFinishedAtOnce;
  const bool rotates_pairs =
      op.rotary.size == 0 || (op.rotary.interleaved && op.rotary.dtype == DType::float32 && op.positions);
  return rotates_pairs && op.slots && std::has_single_bit(static_cast<uint32_t>(op.pages.size)) &&
         !op.status && op.shape.head_size % kAtOnce == 0 && op.rotary.size % kAtOnce == 0 &&
         op.key_cache.dtype == op.keys.dtype && op.value_cache.dtype == op.keys.dtype &&
         op.query_norm.kind == Norm::Kind::none && op.key_norm.kind == Norm::Kind::none;
}

bool norms_aligned_rows(const Matrix& input, const Norm& norm) {
  return norm.kind != Norm::Kind::none && is_aligned(input.data, {input.stride, input.columns}) &&
         is_aligned(norm.weight, {}) && is_aligned(norm.bias, {});
}

bool is_plain(const Matrix& input, const Norm& norm) {
  return input.dtype == DType::float32 && norms_aligned_rows(input, norm);
}

NormalizeParams params_of(const Device& device, const Normalize& op, const int32_t* order = nullptr) {
  const auto& [input, rows, norm, output, accumulate] = op;
  if (accumulate) return {op, nullptr, is_plain(input, norm) && is_aligned(output.data, {output.stride})};
  if (order || output.dtype == DType::float32 || !is_aligned(output.data, {output.stride}))
    return {op, order};
  if (input.dtype != output.dtype || rows || input.columns > ShortRowsShape::kMostColumns ||
      output.rows >= kUnbounded || !norms_aligned_rows(input, norm))
    return {op, order, is_plain(input, norm)};
  return {.op = op,
          .short_blocks = std::min(ceil_div(static_cast<int32_t>(output.rows), ShortRowsShape::kWarps),
                                   device.multiprocessors * ShortRowsShape::kBlocksPerProcessor)};
}

bool is_whole(const ProductParams& params) {
  const Matrix& output = params.op.output;
  const auto is_fit = [&](const Heads& cache) {
    return !params.appends || is_aligned(cache.data, {cache.outer, cache.token, cache.head});
  };
  return is_aligned(output.data, {output.stride, output.columns}) && is_fit(params.append.key_cache) &&
         is_fit(params.append.value_cache);
}

/// One launch of a GEMM, which covers the plan's rows from `first` on. Unless that is all, the input is
/// ready.
ProductParams share_of(ProductParams params, const Plan& plan, int64_t first) {
  if (plan.rows < params.op.output.rows) {
    params.op.input = rows_of(params.op.input, first, plan.rows);
    params.op.output = rows_of(params.op.output, first, plan.rows);
    if (params.op.addend.data) params.op.addend = rows_of(params.op.addend, first, plan.rows);
    if (params.append.slots) params.append.slots += first;
    if (params.append.positions) params.append.positions += first;
  }
  params.splits = plan.splits;
  params.few_rows = plan.few_rows;
  params.warpgroups = plan.warpgroups;
  return params;
}

/// Attention over each shared prefix, for all the queries that share it.
Attention prefix_pass_of(Attention op) {
  op.batch = op.shared.count;
  op.query_extents = op.shared.queries;
  op.key_extents = op.shared.keys;
  op.window = {};
  return op;
}

int64_t sampling_bytes(int64_t vocabulary) {
  return 2 * ceil_div(vocabulary, Segment::kTokens) * int64_t{sizeof(Segment)} + vocabulary * 4;
}

class GpuBackend final : public Backend, public LaneProbe {
 public:
  GpuBackend() : device_(open_device()), packing_stream_(create_device_stream()) {}

 private:
  DeviceInfo info() const override {
    return {.backend = device_.backend,
            .description = device_.name,
            .bandwidth = device_.bandwidth,
            .runs_ahead = true,
            .shares_host_memory = false,
            .has_float32 = false,
            .survives_fork = false,
            .has_one_order = false,
            .step_tokens = kStepTokens,
            .most_step_tokens = 2 * kStepTokens,
            .batch_tokens = kBatchTokens};
  }
  size_t free_memory() const override { return free_device_memory(); }
  std::vector<std::string> kernels() const override {
    return {kernel_names(device_).begin(), kernel_names(device_).end()};
  }
  std::string probe_lanes(DType dtype) override { return gpu::probe_lanes(*packing_stream_, dtype); }
  void load_kernels() override { load_device_kernels(); }
  Buffer allocate(size_t bytes) override { return allocate_device(bytes); }
  Buffer allocate_staging(size_t bytes) override { return allocate_pinned(bytes); }
  std::unique_ptr<Stream> create_stream() override { return create_device_stream(); }
  std::unique_ptr<Stream> borrow_stream(void* handle) override { return borrow_device_stream(handle); }

  std::unique_ptr<Weight> pack_matrix(const DenseMatrix& matrix, DType dtype) override {
    return upload(*packing_stream_, matrix, dtype);
  }
  std::unique_ptr<Weight> pack_matrix(const QuantizedMatrix& matrix, DType dtype) override {
    return upload(*packing_stream_, matrix, dtype, device_.family);
  }
  std::unique_ptr<Weight> pack_matrix(const BlockMatrix& matrix, DType dtype) override {
    return upload(*packing_stream_, matrix, dtype, device_.family);
  }
  std::unique_ptr<Weight> pack_changes(int64_t outputs, int64_t inputs,
                                       std::span<const LowRankMatrix> changes, DType dtype) override {
    return std::make_unique<DeviceAdapters>(*packing_stream_, outputs, inputs, changes, dtype);
  }

  // A workspace holds the counters and the partial results of split work, then one op's scratch.
  int64_t counter_bytes() const { return round_up(max_split_blocks(device_.multiprocessors) * 4, 256); }
  int64_t split_bytes() const { return counter_bytes() + partial_floats(device_.multiprocessors) * 4; }

  size_t workspace_bytes(const WorkspaceLimits& limits) const override {
    return split_bytes() +
           std::max(limits.rows * round_up(limits.inputs, kVector) * 2 +
                        AdaptShape::partial_bytes(limits.adapter_tiles, limits.inputs, limits.adapter_rank),
                    limits.sampled_rows * sampling_bytes(limits.vocabulary));
  }

  std::byte* scratch(const Context& context, int64_t bytes) const {
    require(split_bytes() + bytes <= std::ssize(context.workspace),
            "the workspace has {} bytes, and the op needs {}", context.workspace.size(),
            split_bytes() + bytes);
    return context.workspace.data() + split_bytes();
  }

  SplitSpace split_space(const Context& context) const {
    std::byte* start = scratch(context, 0) - split_bytes();
    return {reinterpret_cast<int32_t*>(start), reinterpret_cast<float*>(start + counter_bytes())};
  }

  void run(const Context& context, const Embed& op) override {
    const auto dense = [](const Weight* table) {
      require(!table || packed(table).format == Format::dense, "embed: a table is not dense or in blocks");
      return table ? packed(table).as_matrix(table->outputs()) : Matrix{};
    };
    require(op.norm.kind == Norm::Kind::none || op.output.columns <= EmbedParams::kWidestNorm,
            "embed: a GPU norms rows of up to {} values, and these have {}", EmbedParams::kWidestNorm,
            op.output.columns);
    EmbedParams params{op, {}, dense(op.position_table), dense(op.type_table)};
    if (const PackedWeight& table = packed(op.table); table.blocks.bytes > 0) {
      const int64_t rows = op.output.rows;
      const int64_t width = op.output.columns;
      params.table = {scratch(context, rows * width * 2), table.dtype, rows, width, width};
      launch_expand_rows(context.stream, {op, table, params.table});
      params.op.tokens = nullptr;
      params.op.scale *= table.unit;
    } else {
      params.table = dense(op.table);
    }
    launch_embed(context.stream, params);
  }

  void run(const Context& context, const Normalize& op) override {
    launch_normalize(context.stream, params_of(device_, op));
  }
  void run(const Context& context, const Combine& op) override { launch_combine(context.stream, op); }
  void run(const Context& context, const Pool& op) override { launch_pool(context.stream, op); }
  void run(const Context& context, const RotaryAppend& op) override {
    launch_rotary_append(context.stream, op);
  }
  void run(const Context& context, const Quantize& op) override { launch_quantize(context.stream, op); }
  void run(const Context& context, const Dequantize& op) override { launch_dequantize(context.stream, op); }
  void run(const Context& context, const Linear& op) override { multiply(context, {.op = op}); }

  void run(const Context& context, const Adapt& op) override {
    const auto* adapters = dynamic_cast<const DeviceAdapters*>(op.adapters);
    require(adapters != nullptr, "adapt: the weight is not this back end's adapters");
    const Matrix& input = op.input;
    const int64_t partial_bytes =
        AdaptShape::partial_bytes(op.tiles.count, input.columns, adapters->largest_rank);
    AdaptParams params{op, adapters->changes.data<PackedChange>(), adapters->largest_rank,
                       AdaptShape::splits(input.columns),
                       reinterpret_cast<float*>(scratch(context, partial_bytes))};
    if (input.dtype != adapters->dtype || !is_aligned(input.data, {input.stride, input.columns})) {
      const int64_t stride = round_up(input.columns, kVector);
      params.op.input = {scratch(context, partial_bytes + input.rows * stride * 2) + partial_bytes,
                         adapters->dtype, input.rows, stride, stride};
      launch_normalize(context.stream, params_of(device_, {.input = input, .output = params.op.input}));
    }
    launch_adapt(context.stream, params);
  }

  void run_fused(const Context& context, const Linear& projection, const RotaryAppend& append) override {
    const int32_t head_size = append.shape.head_size;
    bool is_fused = suits_epilogue(append);
    for_each_part(projection, [&](const Linear&, int64_t first) { is_fused &= first % head_size == 0; });
    if (!is_fused) return Backend::run_fused(context, projection, append);
    for_each_part(projection, [&](const Linear& part, int64_t first) {
      // The epilogue finds its KV heads by counting past the query heads, and a later part starts further on.
      RotaryAppend shifted = append;
      shifted.shape.query_heads -= static_cast<int32_t>(first / head_size);
      multiply(context, {.op = part, .appends = true, .append = shifted, .head_size = head_size});
    });
  }

  /// Plans the rows of a GEMM from `first` on. A mixed batch takes two launches if its phases sum
  /// differently.
  Plan plan_rows(const Context& context, const ProductParams& params, int64_t first) const {
    const Linear& op = params.op;
    const bool stops_at_prefill = first < op.decode_rows && decode_splits(device_, params.weight) > 1;
    return plan_linear(device_,
                       {.weight = params.weight,
                        .rows = (stops_at_prefill ? op.decode_rows : op.output.rows) - first,
                        .phase = first < op.decode_rows ? Phase::decode : op.phase,
                        .ends_simply = !params.appends && has_simple_ending(op, params.weight),
                        .ends_block = op.ends_block,
                        .next_weight = params.next_weight},
                       context.kernel);
  }

  /// Norms, gathers or converts a GEMM's input into the workspace, unless the kernel does that for itself.
  void prepare_input(const Context& context, const Plan& plan, ProductParams& params) const {
    Linear& op = params.op;
    const int64_t rows = op.output.rows;
    params.input_is_ready = op.input.dtype == params.weight.dtype && !op.rows && !params.weight.order &&
                            op.norm.kind == Norm::Kind::none &&
                            is_aligned(op.input.data, {op.input.stride, op.input.columns});
    if (params.input_is_ready) return;
    // Short rows of 16 bits have a kernel of their own for norms, which sums in another order.
    if (plan.kernel == Kernel::few_rows && rows == 1 &&
        (op.input.dtype == DType::float32 || op.norm.kind == Norm::Kind::none)) {
      params.input_is_plain = !params.weight.order && is_plain(op.input, op.norm);
      return;
    }
    const int64_t stride = round_up(op.input.columns, kVector);
    const Matrix ready{scratch(context, rows * stride * 2), params.weight.dtype, rows, stride, stride};
    launch_normalize(context.stream,
                     params_of(device_, {op.input, op.rows, op.norm, ready}, params.weight.order));
    op.input = ready;
    params.input_is_ready = true;
  }

  void multiply(const Context& context, ProductParams params) {
    const Linear& op = params.op;
    params.weight = packed(op.weight);
    if (op.next_weight) params.next_weight = packed(first_part(op.next_weight));
    params.outputs = static_cast<int32_t>(op.weight->outputs());
    params.output_is_whole = is_whole(params);
    for (int64_t first = 0; first < op.output.rows;) {
      const Plan plan = plan_rows(context, params, first);
      if (first == 0) prepare_input(context, plan, params);
      launch_product(context, plan, share_of(params, plan, first));
      first += plan.rows;
    }
  }

  void launch_product(const Context& context, const Plan& plan, ProductParams params) const {
    if (plan.kernel == Kernel::few_rows) return launch_few_rows(context.stream, plan, params);
    if constexpr (TERCEL_WITH_HOPPER) {
      if (plan.kernel == Kernel::dense_tiles) return launch_dense_tiles(context.stream, plan, params);
      if (plan.kernel == Kernel::product_warpgroups) return launch_warpgroups(context.stream, plan, params);
    }
    if (plan.splits > 1) params.split = split_space(context);
    launch_tiled(context.stream, plan, params);
  }

  void run(const Context& context, const Attention& op) override {
    for (const Heads& heads : {op.queries, op.keys, op.values, op.output}) {
      require(heads.dtype == op.queries.dtype && heads.dtype != DType::float32,
              "attention: a tensor is {}, and a GPU needs all in float16 or all in bfloat16",
              name_of(heads.dtype));
    }
    const PrefixResults prefix = can_share_prefixes(op) ? attend_to_prefixes(context, op) : PrefixResults{};
    attend(context, plan_attention(device_, op, context.kernel), {.op = op, .prefix = prefix});
  }

  /// Takes as many of the prefixes' spans as the workspace has room for.
  PrefixResults attend_to_prefixes(const Context& context, const Attention& op) const {
    const int64_t row = partial_row_floats(op);
    PrefixResults results{
        .first_span = {.data = scratch(context, 0), .token = op.shape.query_heads * row, .head = row}};
    results.span_floats = std::max(op.query_extents.capacity, 1) * results.first_span.token;
    results.spans = static_cast<int32_t>(
        std::min<int64_t>(op.shared.keys.max_length / SharedPrefixes::kMultiple,
                          (std::ssize(context.workspace) - split_bytes()) / 4 / results.span_floats));
    if (results.spans == 0 || op.shared.queries.max_length == 0) return {};
    const Attention runs = prefix_pass_of(op);
    const Plan plan = plan_shared_prefixes(device_, runs, results.spans);
    results.tiles = plan.row_tiles * runs.shape.kv_heads * runs.batch;
    attend(context, plan, {.op = runs, .prefix = results});
    return results;
  }

  void attend(const Context& context, const Plan& plan, AttentionParams params) const {
    const Attention& op = params.op;
    params.is_aligned = is_aligned(op);
    if (plan.keys.slots > 0 || plan.kernel == Kernel::attention_warpgroups)
      params.split = split_space(context);
    params.group = op.shape.query_heads / op.shape.kv_heads;
    params.row_tiles = plan.row_tiles;
    params.kv_heads = op.shape.kv_heads;
    params.strands = plan.row_tiles * op.shape.kv_heads;
    params.splits = plan.splits;
    params.keys = plan.keys;
    params.backwards_from = plan.keys.spares_lead ? static_cast<int32_t>(plan.blocks - 1) : 0;
    if (plan.kernel == Kernel::split_keys) return launch_split_keys(context.stream, plan, params);
    if (plan.kernel == Kernel::shared_prefix) return launch_shared_prefix(context.stream, plan, params);
    if (plan.kernel == Kernel::query_tiles) return launch_query_tiles(context.stream, plan, params);
    if constexpr (TERCEL_WITH_HOPPER) {
      if (plan.kernel == Kernel::mapped_split_keys)
        return launch_mapped_split_keys(context.stream, plan, params);
      launch_warpgroups(context.stream, plan, params);
    }
  }

  void run(const Context& context, const RemovePadding& op) override { launch_padding(context.stream, op); }
  void run(const Context& context, const RestorePadding& op) override { launch_padding(context.stream, op); }

  void run(const Context& context, const Sample& op) override {
    const auto segments = static_cast<int32_t>(ceil_div(op.logits.columns, Segment::kTokens));
    auto* summaries =
        reinterpret_cast<Segment*>(scratch(context, op.logits.rows * sampling_bytes(op.logits.columns)));
    launch_sample(context.stream, {op, segments, summaries,
                                   reinterpret_cast<float*>(summaries + op.logits.rows * 2 * segments)});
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
