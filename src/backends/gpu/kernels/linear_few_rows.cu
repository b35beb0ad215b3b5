// The product for decoding, whose time is that of reading the weights once.
//
// A block takes some whole strips, which are one run of records, and each warp streams a share of that run
// through a ring of its own, so the main loop has no block barrier. The rings fill while the previous kernel
// still runs. The block norms a single row for itself, and adds up its warps' sums at the end.
#include "backends/gpu/kernels/epilogue.h"
#include "backends/gpu/kernels/norm.h"
#include "backends/gpu/kernels/record_ring.h"

namespace tercel::gpu {
namespace {

template <class Weights>
class FewRows {
 public:
  using Params = ProductParams;
  static constexpr int kWarps = FewRowsShape::kWarps;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kBlocksPerProcessor = 2;                        // its own, and the next kernel's
  static constexpr int kSharedBytes = portable_shared_bytes(kFamily);  // but for Hopper's plans

  TERCEL_DEVICE static void run(const Params& params) {
    FewRows block(params);
    block.ring_.prefetch(params.tiling.prefetched_stages);
    const NormRow::Held<kHeld> norm_weights(
        params.op.norm.weight, params.input_is_plain ? static_cast<int>(params.op.input.columns) : 0,
        block.whole_block());
    await_predecessor_only();
    block.stage_input(norm_weights);

    // A team finishes a row. Its last warp goes first, as the block's last has the fewest records.
    const Team team{block.rows_ == 1 ? kWarps : block.rows_ == 2 ? kWarps / 2 : 1, nullptr};
    int output =
        team.index() < block.rows_ ? (team.threads() - 1 - team.thread()) * Epilogue::kWidth : kUnbounded;
    Ending ending;
    if (output < block.strips_ * kTile) ending = block.prepare(team.index(), output);
    release_successor();

    Weights::with_reader(params.weight,
                         [&]<class Reader>(Reader) { block.template multiply_records<Reader>(); });
    sync_block();
    while (output < block.strips_ * kTile) {
      ending.epilogue.finish(
          params, EpilogueForm::of(params), ending.row,
          add_parts(ending.parts, [&](int i) { return ending.sums + i * block.rows_ * kTile; }));
      output += team.threads() * Epilogue::kWidth;
      if (output < block.strips_ * kTile) ending = block.prepare(team.index(), output);
    }
  }

 private:
  using T = typename Weights::Value;
  static constexpr int kRecords = RecordRing<Weights>::kRecords;
  static constexpr int kHeld = 4;
  static_assert(FewRowsShape::kMaxRows <= kWarps);

  /// All that a thread needs, but for the sums themselves, to finish some outputs of a row.
  struct Ending {
    Epilogue epilogue;
    Epilogue::Row row;
    const float* sums = nullptr;  ///< of the first warp that has any
    int parts = 0;
  };

  TERCEL_DEVICE explicit FewRows(const Params& params)
      : params_(params),
        weight_(params.weight),
        rows_(static_cast<int>(params.op.output.rows)),
        first_strip_(block_index() * (params.tiling.strips - 1) +
                     std::min(block_index(), params.tiling.full_blocks)),
        strips_(params.tiling.strips - (block_index() < params.tiling.full_blocks ? 0 : 1)),
        share_(takes_turns() ? kRecords : ceil_div(strips_ * weight_.chunks, kWarps * kRecords) * kRecords),
        records_(uniform(std::min(takes_turns() ? int{kUnbounded} : share_,
                                  strips_ * weight_.chunks - warp_index() * share_))),
        strip_(uniform(warp_index() * share_ / weight_.chunks)),
        chunk_(uniform(warp_index() * share_ - strip_ * weight_.chunks)),
        ring_(weight_, params.tiling.ring, first_strip_ + strip_, chunk_, records_),
        operands_{input(), input_stride(), rows_} {}

  /// Then every warp has a part of every strip, and no stage lies across two. Otherwise a warp's share is one
  /// run.
  TERCEL_DEVICE bool takes_turns() const { return params_.tiling.ring.turns > 1; }

  TERCEL_DEVICE static T* input() { return reinterpret_cast<T*>(shared_memory()); }
  TERCEL_DEVICE int input_stride() const { return shared_stride(weight_.padded_inputs(), kFamily); }
  TERCEL_DEVICE Team whole_block() const { return {kWarps, sums(0, 0)}; }

  /// A warp's sums for a strip, [rows, 16]. In runs, strips and warps both only advance, so no two meet in
  /// one place.
  TERCEL_DEVICE float* sums(int strip, int warp) const {
    return reinterpret_cast<float*>(shared_memory() + params_.tiling.sums_offset) +
           (strip * params_.tiling.ring.turns + warp) * rows_ * kTile;
  }

  TERCEL_DEVICE void stage_input(const NormRow::Held<kHeld>& norm_weights) const {
    const Linear& op = params_.op;
    const int width = weight_.padded_inputs();
    if (params_.input_is_ready) {
      TERCEL_LOOP
      for (int row = 0; row < rows_; ++row) {
        const T* from = static_cast<const T*>(op.input.data) + row * op.input.stride;
        TERCEL_LOOP
        for (int k = thread_index() * kVector; k < width; k += kThreads * kVector) {
          Copies<1, 0>().start(0, input() + shared_offset(row, k, input_stride()), from + k,
                               k < op.input.columns);
        }
      }
      commit_copies();
      await_copies<0>();
    } else {
      const NormalizeParams staging{{op.input, op.rows, op.norm, {input(), dtype_of<T>(), 1, width}},
                                    weight_.order};
      const NormRow row(staging, 0, whole_block());
      params_.input_is_plain ? row.normalize_plain(norm_weights) : row.normalize();
    }
    sync_block();
  }

  template <class Reader>
  TERCEL_DEVICE void multiply_records() {
    const int advance = kRecords * params_.tiling.ring.turns;
    Sums total{};
    TERCEL_LOOP
    for (; records_ > 0; records_ -= advance) {
      // With no branch between them, the records hide each other's latencies.
      const std::byte* record = ring_.await();
      Sums parts[kRecords] = {};
      TERCEL_UNROLL
      for (int i = 0, chunk = chunk_; i < kRecords; ++i, chunk = chunk + 1 == weight_.chunks ? 0 : chunk + 1)
        multiply_record(Reader(weight_, record + i * weight_.record_bytes), chunk, parts[i]);
      ring_.release();

      if (takes_turns() || (chunk_ + kRecords <= weight_.chunks && records_ > kRecords)) {
        TERCEL_UNROLL
        for (const Sums& part : parts) add(part, total);
        chunk_ += advance;
        if (chunk_ >= weight_.chunks) end_strip<Reader>(total);
        continue;
      }
      TERCEL_UNROLL
      for (int i = 0; i < kRecords; ++i) {
        if (i >= records_) break;
        add(parts[i], total);
        if (++chunk_ == weight_.chunks || i + 1 == records_) end_strip<Reader>(total);
      }
    }
  }

  template <class Reader>
  TERCEL_DEVICE void multiply_record(Reader reader, int chunk, Sums& total) const {
    Operand<T> ones;
    TERCEL_UNROLL
    for (uint32_t& pair : ones.pairs) pair = make_pair<T>(1, 1);

    TERCEL_UNROLL
    for (int first = 0; first < Weights::kDepth / kTile; first += Reader::kSpan) {
      Sums products{};
      Sums inputs{};
      TERCEL_UNROLL
      for (int step = first; step < first + Reader::kSpan; step += 2) {
        OperandY<T> rows[2];
        operands_.load(chunk * Weights::kDepth, step * kTile, rows);
        TERCEL_UNROLL
        for (int i = 0; i < 2; ++i) {
          multiply_few(products, reader.raw(step + i), rows[i]);
          if constexpr (Weights::kFormat == Format::int4) multiply_few(inputs, ones, rows[i]);
        }
      }
      TERCEL_UNROLL
      for (int v = 0; v < Lanes::kValues; ++v) {
        if (Lanes::column(0, v) < FewRowsShape::kMaxRows)
          total.values[v] =
              reader.correct(Lanes::row_slot(v), products.values[v], inputs.values[v], total.values[v]);
      }
    }
  }

  TERCEL_DEVICE static void add(const Sums& part, Sums& total) {
    TERCEL_UNROLL
    for (int v = 0; v < Lanes::kValues; ++v) total.values[v] += part.values[v];
  }

  template <class Reader>
  TERCEL_DEVICE void end_strip(Sums& total) {
    TERCEL_UNROLL
    for (int v = 0; v < Lanes::kValues; ++v) total.values[v] *= 1 / Reader::unit(Lanes::row_slot(v));
    for_each_sum(total, [&](int output, int row, float sum) {
      if (row < FewRowsShape::kMaxRows && row < rows_) sums(strip_, warp_index())[row * kTile + output] = sum;
    });
    total = {};
    chunk_ = std::max(chunk_ - weight_.chunks, 0);
    ++strip_;
  }

  /// `output` counts from the block's first.
  TERCEL_DEVICE Ending prepare(int row, int output) const {
    const EpilogueForm form = EpilogueForm::of(params_);
    const Epilogue epilogue(params_, form, first_strip_ * kTile + output);
    const int strip = output / kTile;
    const int first = takes_turns() ? 0 : strip * weight_.chunks / share_;
    const int end = takes_turns() ? kWarps : ceil_div((strip + 1) * weight_.chunks, share_);
    return {epilogue, epilogue.prepare(params_, form, row), sums(strip, first) + row * kTile + output % kTile,
            end - first};
  }

  const Params& params_;
  const PackedWeight& weight_;
  int rows_;
  int first_strip_;
  int strips_;
  int share_;  ///< records from one warp's first to the next's

  // From this warp's next record to the end of its share.
  int records_;
  int strip_;
  int chunk_;
  RecordRing<Weights> ring_;

  FewOperands<T> operands_;
};

}  // namespace

void launch_few_rows(Stream* stream, const Plan& plan, const ProductParams& params) {
  with_format(params.weight, [&](auto format) {
    launch<FewRows<decltype(format)>>({stream, plan.blocks, plan.shared_bytes}, params);
  });
}

}  // namespace tercel::gpu
