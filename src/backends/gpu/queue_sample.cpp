// The sampler's launches.
#include <algorithm>

#include "backends/gpu/packing.h"
#include "backends/gpu/queue.h"
#include "core/check.h"

namespace tercel::gpu {
namespace {

int64_t floats_bytes(int64_t rows, int64_t vocabulary) { return round_up(rows * vocabulary * 4, 16); }

/// Of the summaries and the scores.
int64_t scoring_bytes(int64_t rows, int64_t vocabulary) {
  return rows * 2 * ceil_div(vocabulary, Segment::kTokens) * int64_t{sizeof(Segment)} +
         floats_bytes(rows, vocabulary);
}

/// The estimates are scored, and so is a copy of them with the exact logits of the candidates.
int64_t screening_bytes(int64_t rows, int64_t vocabulary) {
  return 2 * scoring_bytes(rows, vocabulary) + floats_bytes(rows, vocabulary);
}

SampleParams scoring_in(std::byte* scratch, const Sample& op) {
  const auto segments = static_cast<int32_t>(ceil_div(op.logits.columns, Segment::kTokens));
  auto* summaries = reinterpret_cast<Segment*>(scratch);
  return {op, segments, summaries, reinterpret_cast<float*>(summaries + op.logits.rows * 2 * segments)};
}

void queue_screened(const Device& device, const Context& context, const Sample& op) {
  const auto* screen = dynamic_cast<const DeviceScreen*>(op.screen);
  require(screen != nullptr, "sample: the screen is not this back end's");
  require(op.states.dtype == screen->head.dtype && is_aligned(op.states.data, {op.states.stride}),
          "sample: the states must be aligned rows of {}", name_of(screen->head.dtype));
  const int64_t rows = op.logits.rows;
  const int64_t vocabulary = op.logits.columns;
  const int64_t each = scoring_bytes(rows, vocabulary);
  std::byte* scratch = Workspace(device, context).scratch(screening_bytes(rows, vocabulary));
  const Matrix logits{scratch + 2 * each, DType::float32, rows, vocabulary, vocabulary};
  const RefineParams params{.estimated = scoring_in(scratch, op),
                            .exact = scoring_in(scratch + each, {logits, op.rows}),
                            .head = screen->head,
                            .splits = decode_splits(device, screen->head),
                            .radii = screen->radii.data<float>()};
  launch_summarize(context.stream, params.estimated);
  launch_refine(context.stream, params);
  launch_choose(context.stream, params.exact);
}

}  // namespace

int64_t sampling_bytes(int64_t rows, int64_t vocabulary) {
  return std::max(scoring_bytes(rows, vocabulary),
                  screening_bytes(std::min(rows, Sample::kMostScreenedRows), vocabulary));
}

void queue_sample(const Device& device, const Context& context, const Sample& op) {
  if (op.screen) return queue_screened(device, context, op);
  const SampleParams params =
      scoring_in(Workspace(device, context).scratch(scoring_bytes(op.logits.rows, op.logits.columns)), op);
  launch_summarize(context.stream, params);
  launch_choose(context.stream, params);
}

}  // namespace tercel::gpu
