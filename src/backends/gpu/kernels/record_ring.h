// One warp's share of a weight's records, streamed through shared memory with no help from other warps.
#pragma once

#include "backends/gpu/kernels/formats.h"
#include "core/attention_rules.h"

namespace tercel::gpu {

/// The same chunks of each of some evenly spaced strips.
struct RecordWalk {
  Range strips;
  int step;  ///< from one strip to the next
  Range chunks;
};

template <class Weights>
class RecordRing {
 public:
  /// In a stage. The last stage of a strip may have fewer, and then the others are rubbish.
  static constexpr int kRecords = RingShape::records_in_stage(Weights::kFormat);

  TERCEL_DEVICE RecordRing(const PackedWeight& weight, const RingShape& shape, const RecordWalk& walk)
      : weight_(weight), shape_(shape), walk_(walk), unfetched_(walk.chunks.size()) {
    const int first = uniform(warp_index()) * shape.stages;
    buffers_ = shared_memory() + shape.offset + first * stage_bytes();
    bulk_copies_ = reinterpret_cast<BulkCopy*>(shared_memory() + shape.copies_offset) + first;
    if constexpr (kIsBulk) {
      if (walk.strips.size() <= 0) return;
      TERCEL_LOOP
      for (int stage = 0; stage < shape.stages; ++stage) bulk_copies_[stage].init();
      sync_warp();
    }
  }

  /// Fills the ring. The walk's strips count from `origin`.
  TERCEL_DEVICE void start(int origin) {
    if (walk_.strips.size() <= 0) return;
    walk_.strips = {origin + walk_.strips.begin, origin + walk_.strips.end};
    TERCEL_LOOP
    for (int stage = 0; stage < shape_.stages; ++stage) fill();
  }

  /// The next stage, which stays until `release`.
  TERCEL_DEVICE const std::byte* await() {
    if constexpr (kIsBulk) {
      bulk_copies_[stage_].await(parity_);
    } else {
      await_copies<RingShape::kLeastStages - 1>(copies_);
      if constexpr (kHoldsCopies) fill();  // into the registers that are now free
      sync_warp();
    }
    return buffers_ + stage_ * stage_bytes();
  }

  TERCEL_DEVICE void release() {
    sync_warp();
    if constexpr (!kHoldsCopies) fill();
  }

 private:
  static constexpr bool kIsBulk = kHasBulkCopies && Weights::kFormat != Format::dense;
  static_assert(sizeof(BulkCopy) == RingShape::kCopyBytes);

  TERCEL_DEVICE int stage_bytes() const { return kRecords * weight_.record_bytes; }
  TERCEL_DEVICE int next_chunk() const { return walk_.chunks.end - unfetched_; }
  TERCEL_DEVICE const std::byte* source() const {
    return weight_.data +
           (int64_t{walk_.strips.begin} * weight_.chunks + next_chunk()) * weight_.record_bytes;
  }

  /// Refills this stage, and moves on to the next. It avoids branches, so that it can hide among the
  /// products.
  TERCEL_DEVICE void fill() {
    std::byte* buffer = buffers_ + stage_ * stage_bytes();
    const bool has_strip = walk_.strips.size() > 0;
    if constexpr (kIsBulk) {
      bulk_copies_[stage_].start_if(has_strip, buffer, source(),
                                    std::min(unfetched_, int{kRecords}) * weight_.record_bytes);
    } else {
      typename Weights::Stream from(weight_, has_strip ? walk_.strips.begin : 0, next_chunk());
      TERCEL_UNROLL
      for (int i = 0; i < kRecords; ++i)
        from.fetch_if(has_strip && i < unfetched_, copies_, i * Weights::kCopies, weight_,
                      buffer + i * weight_.record_bytes);
      commit_copies();
    }
    const bool ends_strip = unfetched_ <= kRecords;
    walk_.strips.begin += ends_strip ? walk_.step : 0;
    unfetched_ = ends_strip ? walk_.chunks.size() : unfetched_ - kRecords;
    const bool wraps = stage_ + 1 == shape_.stages;
    stage_ = wraps ? 0 : stage_ + 1;
    parity_ ^= wraps ? 1 : 0;
  }

  const PackedWeight& weight_;
  const RingShape& shape_;
  RecordWalk walk_;  ///< from the strip that is being fetched
  int unfetched_;    ///< of that strip's records
  Copies<kRecords * Weights::kCopies> copies_;

  std::byte* buffers_;
  BulkCopy* bulk_copies_;
  int stage_ = 0;
  uint32_t parity_ = 1;  ///< until the first filling is done
};

}  // namespace tercel::gpu
