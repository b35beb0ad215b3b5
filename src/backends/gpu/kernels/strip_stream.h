// The main loop of the GEMMs for a few rows: one warp multiplies its strips by rows that lie in shared
// memory.
#pragma once

#include "backends/gpu/kernels/collectives.h"
#include "backends/gpu/kernels/record_ring.h"
#include "backends/gpu/plan.h"

namespace tercel::gpu {

/// The strips that a block takes, counted within the weight, or within one expert's.
TERCEL_DEVICE Range strips_of_block(const FewRowsTiling& tiling, int block) {
  const auto first_of = [&](int each) {
    return each * (tiling.strips - 1) + std::min(each, tiling.full_blocks);
  };
  return {first_of(block), first_of(block + 1)};
}

/// Starts to copy one row of a GEMM's input, of the weight's type, to a row of a tile in shared memory. This
/// `thread` is one of so many that share the work.
template <class T>
TERCEL_DEVICE void fetch_row(const ProductParams& params, int64_t from_row, T* tile, int row, int thread,
                             int threads) {
  const Matrix& input = params.op.input;
  const int width = params.weight.padded_inputs();
  const T* from = static_cast<const T*>(input.data) + from_row * input.stride;
  TERCEL_LOOP
  for (int k = thread * kVector; k < width; k += threads * kVector)
    Copies<1, 0>().start(0, tile + shared_offset(row, k, shared_stride(width, kFamily)), from + k,
                         k < input.columns);
}

template <class Weights>
class StripStream {
 public:
  using T = typename Weights::Value;

  TERCEL_DEVICE StripStream(const PackedWeight& weight, const RingShape& ring, const RecordWalk& walk,
                            const T* input, int rows)
      : weight_(weight),
        walk_(walk),
        ring_(weight, ring, walk_),
        operands_{input, shared_stride(weight.padded_inputs(), kFamily), rows} {}

  /// Fills the ring, for which the rows need not be there yet. The walk's strips count from `origin`.
  TERCEL_DEVICE void start(int origin = 0) { ring_.start(origin); }

  TERCEL_DEVICE int first_strip() const { return walk_.strips.begin; }

  /// The first strip's sums start as `total`, and a later one's as `opening(strip)`. Each strip's go to
  /// `keep(strip, sums)`.
  template <class Opening, class Keep>
  TERCEL_DEVICE void multiply(const Sums& total, const Opening& opening, const Keep& keep) {
    Weights::with_reader(weight_, [&]<class Reader>(Reader) { multiply_by<Reader>(total, opening, keep); });
  }

 private:
  static constexpr int kRecords = RecordRing<Weights>::kRecords;

  /// A chain's products cannot overlap each other, so the ring's upkeep goes between them.
  template <class Reader, class Opening, class Keep>
  TERCEL_DEVICE void multiply_by(Sums total, const Opening& opening, const Keep& keep) {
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
      keep(strip, total);
      if (strip + walk_.step < walk_.strips.end) total = opening(strip + walk_.step);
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

  const PackedWeight& weight_;
  RecordWalk walk_;
  RecordRing<Weights> ring_;
  FewOperands<T> operands_;
};

}  // namespace tercel::gpu
