#include "engine/step_runner.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "engine/step_tables.h"

namespace tercel {
namespace {

constexpr size_t kFirstArenaBytes = size_t{256} << 10;

/// Decode steps are padded to one of a few sizes, so that few graphs are recorded.
int64_t bucket_of(int64_t rows, int64_t most) {
  constexpr int64_t kStep = 8;
  return rows <= kStep ? rows : std::min(round_up(rows, kStep), most);
}

template <class Measure>
int64_t total(const Step& step, const Measure& measure) {
  int64_t sum = 0;
  for (const Piece& piece : step) sum += std::invoke(measure, piece);
  return sum;
}

}  // namespace

StepRunner::StepRunner(Backend& backend, const Decoder& decoder, const KvCache& cache, Buffer workspace,
                       int32_t sampled_vocabulary)
    : backend_(backend),
      decoder_(decoder),
      cache_(cache),
      sampled_vocabulary_(sampled_vocabulary),
      uses_graphs_(backend.info().runs_ahead),
      stream_(backend.create_stream()),
      workspace_(std::move(workspace)),
      arena_(backend, kFirstArenaBytes),
      results_(backend.allocate(2 * decoder.limits().outputs * sizeof(Sampled))),
      host_results_(backend.allocate_staging(results_.size())) {}

StepRunner::Launched StepRunner::launch(Step step) {
  std::stable_partition(step.begin(), step.end(), std::mem_fn(&Piece::is_single));
  const int64_t outputs = total(step, &Piece::outputs);
  const bool replays = uses_graphs_ && outputs == std::ssize(step) && step.back().is_single();
  first_result_ = decoder_.limits().outputs - first_result_;

  make_room(step);
  Inputs inputs = stage(step, replays ? bucket_of(outputs, decoder_.limits().outputs) - outputs : 0);
  arena_.send(*stream_);
  replays ? replay(std::move(inputs)) : compute(inputs);

  const std::span results(host_results_.data<Sampled>() + first_result_, outputs);
  stream_->copy(results.data(), results_.data<Sampled>() + first_result_, results.size_bytes());
  const Matrix logits = decoder_.logits(outputs);
  const auto* row = static_cast<const float*>(logits.data);
  for (const Piece& piece : step) {
    if (!piece.sequence->output.logits.empty()) {
      stream_->copy(piece.sequence->output.logits.data() + (piece.end() - piece.outputs) * logits.columns,
                    row, piece.outputs * logits.columns * sizeof(float));
    }
    row += piece.outputs * logits.stride;
  }
  return {std::move(step), results, stream_->mark()};
}

void StepRunner::make_room(const Step& step) {
  // A generous bound on all that `stage` takes, alignment included.
  const BatchLimits& limits = decoder_.limits();
  const size_t needed =
      (limits.tokens + limits.outputs + 1) * 16 * sizeof(int32_t) + limits.outputs * sizeof(SampleRow) +
      table_bytes(cache_.layout(), step, limits.tokens, limits.outputs) + total(step, [](const Piece& piece) {
        const Sequence& s = *piece.sequence;
        return (std::ssize(s.controls.mask) + 3 * std::ssize(s.output.adjustments.all()) + 32) * 4;
      });
  if (needed <= arena_.capacity()) return;
  stream_->synchronize();
  graphs_.clear();
  arena_ = StepArena(backend_, 2 * needed);
}

/// A row of padding is a sequence with no queries, which stores nothing and samples nothing.
StepRunner::Inputs StepRunner::stage(const Step& step, int64_t padding) {
  const int64_t size = total(step, &Piece::count) + padding;
  const int64_t outputs = total(step, &Piece::outputs) + padding;
  const int64_t sequences = std::ssize(step) + padding;
  const auto tokens = arena_.take<int32_t>(size);
  const auto positions = arena_.take<int32_t>(size);
  const auto output_rows = arena_.take<int32_t>(outputs);
  const auto sample_rows = arena_.take<SampleRow>(outputs);
  const auto query_starts = arena_.take<int32_t>(sequences);
  const auto query_lengths = arena_.take<int32_t>(sequences);

  const auto group_of = [&](int64_t first, int64_t end) {
    return Batch::Group{static_cast<int32_t>(end - first),
                        {query_starts.device + first, query_lengths.device + first}};
  };
  const int64_t singles = std::ranges::count_if(step, &Piece::is_single) + padding;
  Batch batch{.size = size,
              .tokens = tokens.device,
              .sampled = results_.data<Sampled>(),
              .positions = positions.device,
              .tables = stage_tables(arena_, cache_.layout(), step, padding),
              .groups = {group_of(0, singles), group_of(singles, sequences)},
              .outputs = outputs,
              .output_rows = output_rows.device};

  int32_t row = 0;
  int32_t output = 0;
  for (size_t i = 0; i < step.size(); ++i) {
    const Piece& piece = step[i];
    Sequence& sequence = *piece.sequence;
    query_starts.host[i] = row;
    query_lengths.host[i] = piece.count;
    Extents& queries = batch.groups[piece.is_single() ? 0 : 1].queries;
    queries.max_length = std::max(queries.max_length, piece.count);

    for (int32_t position = piece.first; position < piece.end(); ++position, ++row) {
      tokens.host[row] = sequence.output.tokens[position];
      positions.host[row] = position;
      if (position < piece.end() - piece.outputs) continue;
      const bool samples = piece.samples && position + 1 == piece.end();
      sample_rows.host[output] = samples ? stage_sampling(sequence, first_result_ + output)
                                         : stage_scoring(sequence, position + 1, first_result_ + output);
      output_rows.host[output++] = row;
    }
  }
  return {std::move(batch), sample_rows.device};
}

/// Asks for the logprob of the prompt's token at `position`, if it has one there and wants that.
SampleRow StepRunner::stage_scoring(const Sequence& sequence, int32_t position, int64_t result) const {
  if (sequence.request.logprobs < 0 || position >= sequence.request.prompt_length) return {};
  return {.sampling = {.temperature = 0},
          .logprobs = sequence.request.logprobs,
          .result = results_.data<Sampled>() + result,
          .given = sequence.output.tokens[position]};
}

SampleRow StepRunner::stage_sampling(Sequence& sequence, int64_t result) {
  auto* results = results_.data<Sampled>();
  SampleRow row{sequence.request.sampling, sequence.request.seed, sequence.length(),
                sequence.request.logprobs};
  row.result = results + result;
  if (sequence.request.masked) row.mask = arena_.copy_of(std::exchange(sequence.controls.mask, {})).device;
  const auto adjusted = arena_.copy_of(sequence.output.adjustments.all());
  row.adjusted = adjusted.device;
  row.adjusted_count = static_cast<int32_t>(adjusted.host.size());
  sequence.output.adjustments.apply_bans(adjusted.host, sequence.length());
  if (const int32_t last = sequence.output.tokens.back(); last < 0 && sequence.request.has_penalties())
    row.latest = results + ~last;
  sequence.output.tokens.push_back(~static_cast<int32_t>(result));
  return row;
}

void StepRunner::compute(const Inputs& inputs) const {
  const Context context{stream_.get(), workspace_.bytes()};
  decoder_.forward(context, inputs.batch, cache_);
  Matrix logits = decoder_.logits(inputs.batch.outputs);
  logits.columns = sampled_vocabulary_;
  backend_.sample(context, {logits, inputs.rows});
}

void StepRunner::replay(Inputs inputs) {
  Stream::Task& graph = graphs_[inputs.batch.size];
  if (!graph) {
    widen_for_replay(inputs.batch.tables, cache_.layout(), static_cast<int32_t>(decoder_.limits().positions));
    graph = stream_->record([this, inputs] { compute(inputs); });
  }
  graph();
}

}  // namespace tercel
