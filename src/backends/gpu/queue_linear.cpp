// The launches of a GEMM, and of the norm that may come before it.
#include <algorithm>
#include <bit>

#include "backends/gpu/packing.h"
#include "backends/gpu/queue.h"
#include "core/check.h"
#include "core/stacked_weight.h"

namespace tercel::gpu {
namespace {

/// Whether an append can go a few neighbouring channels at a time, and trust its indices.
bool goes_by_vectors(const RotaryAppend& op, int32_t channels) {
  const bool rotates_pairs =
      op.rotary.size == 0 || (op.rotary.interleaved && op.rotary.dtype == DType::float32 && op.positions);
  const bool suits_cache = op.key_cache.dtype == DType::float8
                               ? is_aligned(op.key_cache) && is_aligned(op.value_cache)
                               : op.key_cache.dtype == op.keys.dtype;
  const bool has_slots = op.slots && std::has_single_bit(static_cast<uint32_t>(op.pages.size));
  return rotates_pairs && !op.status && op.shape.head_size % channels == 0 &&
         op.rotary.size % channels == 0 &&
         (!op.keys.data || (has_slots && suits_cache && op.value_cache.dtype == op.key_cache.dtype));
}

/// A GEMM's epilogue never sees a whole head, so it cannot norm one. It counts heads from its first output.
bool suits_epilogue(const Linear& projection, const RotaryAppend& op) {
  const auto is_absent = [](const Norm& norm) { return norm.kind == Norm::Kind::none; };
  return goes_by_vectors(op, ProductParams::kFinishedAtOnce) && op.keys.data &&
         op.queries.data == projection.output.data && is_absent(op.query_norm) && is_absent(op.key_norm) &&
         is_absent(op.value_norm);
}

bool suits_normed_append(const RotaryAppend& op) {
  const auto is_rms = [](const Norm& norm) {
    return norm.kind == Norm::Kind::rms && !norm.bias && is_aligned(norm.weight, {});
  };
  return goes_by_vectors(op, normed_channels(op.shape.head_size)) && is_rms(op.query_norm) &&
         (!op.keys.data || is_rms(op.key_norm)) &&
         (op.value_norm.kind == Norm::Kind::none || is_rms(op.value_norm)) &&
         op.queries.dtype != DType::float32 && is_aligned(op.queries) && is_aligned(op.key_cache) &&
         is_aligned(op.value_cache) && is_aligned(op.rotary.cosines, {2 * op.rotary.stride}) &&
         is_aligned(op.rotary.sines, {});
}

bool norms_aligned_rows(const Matrix& input, const Norm& norm) {
  return norm.kind != Norm::Kind::none && is_aligned(input.data, {input.stride, input.columns}) &&
         is_aligned(norm.weight, {}) && is_aligned(norm.bias, {});
}

NormalizeParams params_of(const Device& device, const Normalize& op, const int32_t* order) {
  const Matrix& input = op.input;
  const Matrix& output = op.output;
  if (op.accumulate)
    return {op, nullptr, is_plain(input, op.norm) && is_aligned(output.data, {output.stride})};
  if (order || output.dtype == DType::float32 || !is_aligned(output.data, {output.stride}))
    return {op, order};
  if (input.dtype != output.dtype || op.rows || input.columns > ShortRowsShape::kMostColumns ||
      output.rows >= kUnbounded || !norms_aligned_rows(input, op.norm))
    return {op, order, is_plain(input, op.norm)};
  return {.op = op,
          .short_blocks = std::min(ceil_div(static_cast<int32_t>(output.rows), ShortRowsShape::kWarps),
                                   device.multiprocessors * ShortRowsShape::kBlocksPerProcessor)};
}

bool is_whole(const ProductParams& params) {
  const Matrix& output = params.op.output;
  return is_aligned(output.data, {output.stride, output.columns}) &&
         (!params.appends || (is_aligned(params.append.key_cache) && is_aligned(params.append.value_cache)));
}

bool appends_simply(const ProductParams& params) {
  const Matrix& addend = params.op.addend;
  const DType dtype = params.weight.dtype;
  const Heads& keys = params.append.key_cache;
  const Heads& values = params.append.value_cache;
  return params.appends && params.output_is_whole && keys.outer == values.outer &&
         keys.token == values.token && params.op.output.dtype == dtype &&
         (!addend.data || (addend.dtype == dtype && is_aligned(addend.data, {addend.stride})));
}

bool has_ready_input(const ProductParams& params) {
  const Linear& op = params.op;
  return op.input.dtype == params.weight.dtype && !op.rows && !params.weight.order &&
         op.norm.kind == Norm::Kind::none && is_aligned(op.input.data, {op.input.stride, op.input.columns});
}

/// The same GEMM, of only some of its rows.
ProductParams some_rows_of(ProductParams params, int64_t first, int64_t count) {
  Linear& op = params.op;
  if (op.rows) {
    op.rows += first;
  } else {
    op.input = rows_of(op.input, first, count);
  }
  op.output = rows_of(op.output, first, count);
  op.decode_rows = std::clamp<int64_t>(op.decode_rows - first, 0, count);
  if (op.addend.data) op.addend = rows_of(op.addend, first, count);
  if (params.append.slots) params.append.slots += first;
  if (params.append.positions) params.append.positions += first;
  return params;
}

class ProductQueue {
 public:
  ProductQueue(const Device& device, const Context& context)
      : device_(device), context_(context), workspace_(device, context) {}

  void multiply(ProductParams params) const {
    const Linear& op = params.op;
    params.weight = packed(op.weight);
    if (op.next_weight) params.next_weight = packed(first_part(op.next_weight));
    params.outputs = static_cast<int32_t>(op.weight->outputs());
    params.output_is_whole = is_whole(params);
    params.appends_simply = appends_simply(params);
    // A decode step is bound by reading the weights, so rounding its inputs would only cost launches and
    // bits.
    const bool rounds = device_.is_hopper && op.phase == Phase::prefill &&
                        params.weight.rounding.scale != InputRounding::Scale::none;
    const int64_t unrounded = rounds ? op.decode_rows : op.output.rows;
    multiply_in_16_bits(some_rows_of(params, 0, unrounded));
    if (unrounded < op.output.rows)
      multiply_in_fp8(some_rows_of(params, unrounded, op.output.rows - unrounded));
  }

 private:
  void multiply_in_16_bits(ProductParams params) const {
    for (int64_t first = 0; first < params.op.output.rows;) {
      const Plan plan = plan_rows(params, first);
      if (first == 0) prepare_input(plan, params);
      launch(plan, some_rows_of(params, first, plan.rows));
      first += plan.rows;
    }
  }

  void multiply_in_fp8(ProductParams params) const {
    const Linear& op = params.op;
    const PackedWeight& weight = params.weight;
    const int64_t rows = op.output.rows;
    const Plan plan =
        plan_fp8_warpgroups(device_, {.weight = weight, .rows = rows, .appends = params.appends});
    require(plan.rows == rows && op.input.columns <= RoundedRows::kMostInputs,
            "linear: {} rows of {} inputs are too many to round to FP8", rows, op.input.columns);
    auto* codes =
        reinterpret_cast<uint8_t*>(workspace_.scratch(RoundedRows::bytes_for(rows, op.input.columns)));
    const int64_t width = RoundedRows::width_for(op.input.columns);
    params.rounded = {.codes = codes,
                      .scales = reinterpret_cast<float*>(codes + rows * width),
                      .width = static_cast<int32_t>(width),
                      .stride = static_cast<int32_t>(RoundedRows::stride_for(rows)),
                      .vary = weight.promotes && weight.format == Format::bytes};
    if constexpr (TERCEL_WITH_HOPPER) {
      const NormalizeParams staging{{op.input, op.rows, op.norm, {nullptr, weight.dtype, rows}},
                                    weight.order,
                                    !weight.order && is_plain(op.input, op.norm)};
      launch_round_rows(context_.stream, {staging, has_ready_input(params), weight.rounding, params.rounded});
    }
    params.input_is_ready = true;
    launch(plan, params);
  }

  /// Plans the rows of a GEMM from `first` on. A mixed batch takes two launches if its phases sum
  /// differently.
  Plan plan_rows(const ProductParams& params, int64_t first) const {
    const Linear& op = params.op;
    const bool stops_at_prefill = first < op.decode_rows && decode_splits(device_, params.weight) > 1;
    return plan_linear(device_,
                       {.weight = params.weight,
                        .rows = (stops_at_prefill ? op.decode_rows : op.output.rows) - first,
                        .phase = first < op.decode_rows ? Phase::decode : op.phase,
                        .ends_simply = !params.appends && has_simple_ending(op, params.weight),
                        .ends_block = op.ends_block,
                        .next_weight = params.next_weight,
                        .appends = params.appends},
                       context_.kernel);
  }

  /// Norms, gathers or converts a GEMM's input into the workspace, unless the kernel does that for itself.
  void prepare_input(const Plan& plan, ProductParams& params) const {
    Linear& op = params.op;
    const int64_t rows = op.output.rows;
    params.input_is_ready = has_ready_input(params);
    if (params.input_is_ready) return;
    // Short rows of 16 bits have a kernel of their own for norms, which sums in another order.
    if (plan.kernel == Kernel::few_rows && rows == 1 &&
        (op.input.dtype == DType::float32 || op.norm.kind == Norm::Kind::none)) {
      params.input_is_plain = !params.weight.order && is_plain(op.input, op.norm);
      return;
    }
    const int64_t stride = round_up(op.input.columns, kVector);
    const Matrix ready{workspace_.scratch(rows * stride * 2), params.weight.dtype, rows, stride, stride};
    queue_normalize(
        device_, context_.stream,
        {.input = op.input, .rows = op.rows, .norm = op.norm, .output = ready, .feeds_next = true},
        params.weight.order);
    op.input = ready;
    op.rows = nullptr;
    op.overlaps_previous = false;
    params.input_is_ready = true;
  }

  void launch(const Plan& plan, ProductParams params) const {
    params.splits = plan.splits;
    params.few_rows = plan.few_rows;
    params.warpgroups = plan.warpgroups;
    if (plan.kernel == Kernel::few_rows) return launch_few_rows(context_.stream, plan, params);
    if constexpr (TERCEL_WITH_HOPPER) {
      if (plan.warpgroups.is_fp8) return launch_fp8_warpgroups(context_.stream, plan, params);
      if (plan.kernel == Kernel::dense_tiles) return launch_dense_tiles(context_.stream, plan, params);
      if (plan.kernel == Kernel::product_warpgroups) return launch_warpgroups(context_.stream, plan, params);
    }
    if (plan.splits > 1) params.split = workspace_.split_space();
    launch_tiled(context_.stream, plan, params);
  }

  const Device& device_;
  const Context& context_;
  Workspace workspace_;
};

}  // namespace

bool is_plain(const Matrix& input, const Norm& norm) {
  return input.dtype == DType::float32 && norms_aligned_rows(input, norm);
}

void queue_normalize(const Device& device, Stream* stream, const Normalize& op, const int32_t* order) {
  // A small norm takes less time than the GEMM after it needs to start. A larger one would be held up by that
  // GEMM's first loads.
  constexpr int64_t kSmallBytes = 512 << 10;
  NormalizeParams params = params_of(device, op, order);
  params.releases_early =
      op.feeds_next && op.output.rows * op.input.columns * size_of(op.input.dtype) <= kSmallBytes;
  launch_normalize(stream, params);
}

void queue_linear(const Device& device, const Context& context, const Linear& op) {
  ProductQueue(device, context).multiply({.op = op});
}

bool queue_fused(const Device& device, const Context& context, const Linear& projection,
                 const RotaryAppend& append) {
  const int32_t head_size = append.shape.head_size;
  bool is_fused = suits_epilogue(projection, append);
  for_each_part(projection, [&](const Linear&, int64_t first) { is_fused &= first % head_size == 0; });
  if (!is_fused && !suits_normed_append(append)) return false;
  for_each_part(projection, [&](const Linear& part, int64_t first) {
    // The epilogue finds its KV heads by counting past the query heads, and a later part starts further on.
    RotaryAppend shifted = append;
    shifted.shape.query_heads -= static_cast<int32_t>(first / head_size);
    const bool is_last = first + part.output.columns == projection.output.columns;
    ProductQueue(device, context)
        .multiply({.op = part,
                   .appends = is_fused,
                   .append = shifted,
                   .head_size = head_size,
                   .lookahead = is_last ? plan_cache_lookahead(append) : CacheLookahead{}});
  });
  if (!is_fused) launch_normed_append(context.stream, append);
  return true;
}

}  // namespace tercel::gpu
