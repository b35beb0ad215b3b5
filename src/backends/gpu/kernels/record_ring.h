// One warp's run of a weight's records, streamed through shared memory with no help from other warps.
#pragma once

#include "backends/gpu/kernels/formats.h"

namespace tercel::gpu {

template <class Weights>
class RecordRing {
 public:
  static constexpr int kRecords = RingShape::records_in_stage(Weights::kFormat);

  /// The run starts at a chunk of a strip, and may go on into the next strips. The ring fills at once.
  TERCEL_DEVICE RecordRing(const PackedWeight& weight, const RingShape& shape, int strip, int chunk,
                           int records)
      : weight_(weight), shape_(shape), unfetched_(records) {
    const int first = uniform(warp_index()) * shape.stages;
    buffer_ = shared_memory() + shape.offset + first * kRecords * weight.record_bytes;
    end_ = buffer_ + shape.stages * kRecords * weight.record_bytes;
    copy_ = reinterpret_cast<BulkCopy*>(shared_memory() + shape.copies_offset) + first;
    if constexpr (kIsBulk) {
      source_ = weight.data + (int64_t{strip} * weight.chunks + chunk) * weight.record_bytes;
      TERCEL_LOOP
      for (int stage = 0; stage < shape.stages; ++stage) copy_[stage].init();
      sync_warp();
    } else {
      source_ = {weight, strip, chunk};
    }
    TERCEL_LOOP
    for (int stage = 0; stage < shape.stages; ++stage) fill();
  }

  /// The next `kRecords`, which stay until `release`. Any past the end of the run are rubbish.
  TERCEL_DEVICE const std::byte* await() {
    if constexpr (kIsBulk) {
      copy_->await(parity_);
    } else {
      await_copies<RingShape::kLeastStages - 1>(copies_);
      if constexpr (kHoldsCopies) fill();  // into the registers that are now free
      sync_warp();
    }
    return buffer_;
  }

  TERCEL_DEVICE void release() {
    sync_warp();
    if constexpr (!kHoldsCopies) fill();
  }

  /// Hints at the stages that follow those in the ring.
  TERCEL_DEVICE void prefetch(int stages) const {
    if constexpr (kIsBulk) {
      if (const int ahead = lane_index() * advance(); lane_index() < stages && ahead + kRecords <= unfetched_)
        gpu::prefetch(source_ + ahead * weight_.record_bytes, kRecords * weight_.record_bytes);
    }
  }

 private:
  static constexpr bool kIsBulk = kHasBulkCopies && Weights::kFormat == Format::int4;
  static_assert(sizeof(BulkCopy) == RingShape::kCopyBytes);

  TERCEL_DEVICE int advance() const { return kRecords * shape_.turns; }

  /// Refills this stage, and moves on to the next.
  TERCEL_DEVICE void fill() {
    const int stage_bytes = kRecords * weight_.record_bytes;
    if constexpr (kIsBulk) {
      if (unfetched_ > 0)
        copy_->start(buffer_, source_, std::min(unfetched_ * weight_.record_bytes, stage_bytes));
      source_ += advance() * weight_.record_bytes;
    } else {
      TERCEL_UNROLL
      for (int i = 0; i < kRecords; ++i)
        source_.fetch_if(i < unfetched_, copies_, i * Weights::kCopies, weight_,
                         buffer_ + i * weight_.record_bytes);
      if constexpr (Weights::kFormat == Format::int4) source_.skip(weight_, advance() - kRecords);
      commit_copies();
    }
    unfetched_ -= advance();
    buffer_ += stage_bytes;
    ++copy_;
    if (buffer_ != end_) return;
    buffer_ -= shape_.stages * stage_bytes;
    copy_ -= shape_.stages;
    parity_ ^= 1;
  }

  const PackedWeight& weight_;
  const RingShape& shape_;

  int unfetched_;
  std::conditional_t<kIsBulk, const std::byte*, typename Weights::Stream> source_;
  Copies<kRecords * Weights::kCopies> copies_;

  std::byte* buffer_;
  const std::byte* end_;
  BulkCopy* copy_;
  uint32_t parity_ = 1;  ///< until the first filling is done
};

}  // namespace tercel::gpu
