// The GEMM for decoding a few sequences, whose time is that of reading the weights once.
//
// A block takes some whole strips. Each warp takes one split of some of them, and streams its records through
// a ring of its own, so the main loop has no block barrier. The rings fill while the previous kernel still
// runs. The block norms a single row for itself, and adds up the splits at the end.
#include "backends/gpu/kernels/epilogue.h"
#include "backends/gpu/kernels/norm.h"
#include "backends/gpu/kernels/record_ring.h"

namespace tercel::gpu {
namespace {

template <class Weights>
class FewRows {
 public:
  using Params = ProductParams;
  static constexpr int kThreads = FewRowsShape::kMostWarps * kLanes;
  static constexpr int kBlocksPerProcessor = 2;                        // its own, and the next kernel's
  static constexpr int kSharedBytes = portable_shared_bytes(kFamily);  // but for Hopper's plans

  TERCEL_DEVICE static void run(const Params& params) {
    FewRows block(params);
    const Sums opening = first_sums(params, block.walk_.strips.begin, block.split_);
    const Team team{norm_warps(params.op.input.columns, kLanes), block.sums(0, 0)};
    const NormRow::Held<kHeld> norm_weights(
        params.op.norm.weight,
        params.input_is_plain && team.index() == 0 ? static_cast<int>(params.op.input.columns) : 0, team);
    // The last warp streams no weights, so the endings start from there, and wait for their reads meanwhile.
    int place = block.threads() - 1 - thread_index();
    Ending ending = block.locate(place);
    block.look_ahead(block.tiling_.lookahead);
    await_predecessor_only();
    block.stage_input(team, norm_weights);
    block.prepare(ending);
    release_successor();

    Weights::with_reader(params.weight,
                         [&]<class Reader>(Reader) { block.template multiply<Reader>(opening); });
    sync_block();
    while (ending.row < block.rows_) {
      block.finish(ending);
      ending = block.locate(place += block.threads());
      block.prepare(ending);
    }
  }

 private:
  using T = typename Weights::Value;
  static constexpr int kRecords = RecordRing<Weights>::kRecords;
  static constexpr int kHeld = 4;

  /// Four outputs of one row, for a thread to finish.
  struct Ending {
    int row;
    int output;  ///< from the block's first
    Epilogue epilogue;
    Epilogue::Row prepared;
  };

  TERCEL_DEVICE explicit FewRows(const Params& params)
      : params_(params),
        weight_(params.weight),
        tiling_(params.few_rows),
        rows_(static_cast<int>(params.op.output.rows)),
        strips_{first_strip_of(block_index()), first_strip_of(block_index() + 1)},
        split_(uniform(warp_index()) % params.splits),
        walk_(walk_of(uniform(warp_index()) / params.splits)),
        ring_(weight_, tiling_.ring, walk_),
        operands_{input(), input_stride(), rows_} {}

  TERCEL_DEVICE int first_strip_of(int block) const {
    return block * (tiling_.strips - 1) + std::min(block, tiling_.full_blocks);
  }

  /// A *crew* has a warp for each split.
  TERCEL_DEVICE RecordWalk walk_of(int crew) const {
    return {{crew < tiling_.crews ? strips_.begin + crew : strips_.end, strips_.end},
            tiling_.crews,
            {first_chunk_of(split_, params_.splits, weight_),
             first_chunk_of(split_ + 1, params_.splits, weight_)}};
  }

  TERCEL_DEVICE int threads() const { return tiling_.warps * kLanes; }
  TERCEL_DEVICE static T* input() { return reinterpret_cast<T*>(shared_memory()); }
  TERCEL_DEVICE int input_stride() const { return shared_stride(weight_.padded_inputs(), kFamily); }

  /// The sums of one split of one of the block's strips, as [rows, 16].
  TERCEL_DEVICE float* sums(int strip, int split) const {
    return reinterpret_cast<float*>(shared_memory() + tiling_.sums_offset) +
           (strip * params_.splits.value() + split) * rows_ * kTile;
  }

  TERCEL_DEVICE void look_ahead(const Lookahead& ahead) const {
    if (!kHasBulkCopies || uniform(warp_index()) != tiling_.warps - 1) return;
    Pace pace(ahead.cycles);
    TERCEL_LOOP
    for (int run = block_index(); run < ahead.runs; run += tiling_.blocks) {
      if (lane_index() == 0)
        prefetch(params_.next_weight.data + ahead.offset + int64_t{run} * ahead.stride, ahead.bytes);
      pace.wait();
    }
    sync_warp();
  }

  TERCEL_DEVICE void stage_input(const Team& team, const NormRow::Held<kHeld>& norm_weights) const {
    const Linear& op = params_.op;
    const int width = weight_.padded_inputs();
    if (params_.input_is_ready) {
      TERCEL_LOOP
      for (int row = 0; row < rows_; ++row) {
        const T* from = static_cast<const T*>(op.input.data) + row * op.input.stride;
        TERCEL_LOOP
        for (int k = thread_index() * kVector; k < width; k += threads() * kVector) {
          Copies<1, 0>().start(0, input() + shared_offset(row, k, input_stride()), from + k,
                               k < op.input.columns);
        }
      }
      commit_copies();
      await_copies<0>();
    } else {
      const NormalizeParams staging{{op.input, op.rows, op.norm, {input(), dtype_of<T>(), 1, width}},
                                    weight_.order};
      const NormRow row(staging, team.index(), team);
      params_.input_is_plain ? row.normalize_plain(norm_weights) : row.normalize();
    }
    sync_block();
  }

  /// A chain's products cannot overlap each other, so the ring's upkeep goes between them.
  template <class Reader>
  TERCEL_DEVICE void multiply(Sums total) {
    if (walk_.strips.size() <= 0) return;
    Reader readers[kRecords];
    read_stage(readers);
    TERCEL_LOOP
    for (int strip = walk_.strips.begin; strip < walk_.strips.end; strip += walk_.step) {
      TERCEL_LOOP
      for (int chunk = walk_.chunks.begin; chunk < walk_.chunks.end; chunk += kRecords) {
        multiply_record</*kReleases=*/true>(readers[0], chunk, total);
        const Reader last = readers[kRecords - 1];
        if (chunk + kRecords < walk_.chunks.end || strip + walk_.step < walk_.strips.end) read_stage(readers);
        if (kRecords > 1 && chunk + 1 < walk_.chunks.end) multiply_record<false>(last, chunk + 1, total);
      }
      float* to = sums(strip - strips_.begin, split_);
      for_each_sum(total, [&](int output, int row, float sum) {
        if (row < FewRowsShape::kMaxRows && row < rows_) to[row * kTile + output] = sum;
      });
      if (strip + walk_.step < walk_.strips.end) total = first_sums(params_, strip + walk_.step, split_);
    }
  }

  template <class Reader>
  TERCEL_DEVICE void read_stage(Reader (&readers)[kRecords]) {
    static_assert(kRecords == (Reader::kHoldsRecord ? 2 : 1));
    const std::byte* stage = ring_.await();
    TERCEL_UNROLL
    for (int i = 0; i < kRecords; ++i) readers[i] = {weight_, stage + i * weight_.record_bytes};
  }

  template <bool kReleases, class Reader>
  TERCEL_DEVICE void multiply_record(const Reader& reader, int chunk, Sums& total) {
    constexpr int kSteps = Weights::kDepth / kTile;
    TERCEL_UNROLL
    for (int step = 0; step < kSteps; step += 2) {
      OperandY<T> rows[2];
      operands_.load(chunk * Weights::kDepth, step * kTile, rows);
      TERCEL_UNROLL
      for (int j = 0; j < 2; ++j) multiply_few(total, reader.step(step + j), rows[j]);
      if (kReleases && step == (Reader::kHoldsRecord ? 0 : kSteps - 2)) ring_.release();
    }
  }

  /// The block's endings are numbered row by row.
  TERCEL_DEVICE Ending locate(int place) const {
    const int across = strips_.size() * (kTile / Epilogue::kWidth);
    const int output = place % across * Epilogue::kWidth;
    return {place / across, output, {params_, EpilogueForm::of(params_), strips_.begin * kTile + output}};
  }

  TERCEL_DEVICE void prepare(Ending& ending) const {
    if (ending.row < rows_)
      ending.prepared = ending.epilogue.prepare(params_, EpilogueForm::of(params_), ending.row);
  }

  TERCEL_DEVICE void finish(const Ending& ending) const {
    const float* first = sums(ending.output / kTile, 0) + ending.row * kTile + ending.output % kTile;
    ending.epilogue.finish(
        params_, EpilogueForm::of(params_), ending.row, ending.prepared,
        add_parts(params_.splits.value(), [&](int split) { return first + split * rows_ * kTile; }));
  }

  const Params& params_;
  const PackedWeight& weight_;
  const FewRowsTiling& tiling_;
  int rows_;
  Range strips_;  ///< the block's
  int split_;     ///< this warp's
  RecordWalk walk_;
  RecordRing<Weights> ring_;
  FewOperands<T> operands_;
};

}  // namespace

void launch_few_rows(Stream* stream, const Plan& plan, const ProductParams& params) {
  with_format(params.weight, [&](auto format) {
    launch<FewRows<decltype(format)>>({stream, plan.blocks, plan.shared_bytes, plan.few_rows.warps * kLanes},
                                      params);
  });
}

}  // namespace tercel::gpu
