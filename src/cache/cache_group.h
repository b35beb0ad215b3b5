#pragma once

#include "cache/layout.h"
#include "cache/page_pool.h"
#include "cache/sequence_cache.h"

namespace tercel {

/// Keeps the block tables of the layers that share a window. A group with full attention holds every block of
/// a sequence. One with a sliding window holds only those that the next queries can see.
class CacheGroup {
 public:
  /// `index` is the group's place in `SequenceCache::tables` and `Prefix::blocks`.
  CacheGroup(PagePool& pool, int32_t index, const GroupShape& shape, int32_t page_size)
      : pool_(pool), index_(index), shape_(shape), page_size_(page_size) {}

  BlockTable empty_table() const { return {.bundles = shape_.bundles}; }

  /// How many more pages the sequence will hold at its peak, while it grows to `length` tokens.
  int64_t pages_to_finish(const SequenceCache& cache, int32_t length, int32_t step_tokens) const;
  /// The pages that `reserve` would take.
  int64_t pages_to_reserve(const SequenceCache& cache, int32_t end, int32_t length) const;
  /// Allocates blocks for a step that computes the tokens before `end`, in a sequence that has `length`
  /// tokens so far.
  void reserve(SequenceCache& cache, int32_t end, int32_t length);

  /// Enters the sequence's first `blocks` in the prefix cache, and frees those that have slid out of the
  /// window of every query from position `computed` on.
  void commit(SequenceCache& cache, int32_t blocks, int32_t computed);

  /// The longest prefix cache hit, of at most `most` blocks. Full attention needs every block of the prefix
  /// to be cached, and a sliding window only those of its last window. The result is at least
  /// `cache.published`.
  int32_t reusable_blocks(const SequenceCache& cache, int32_t most) const;
  /// Puts the cached blocks of a hit that `reusable_blocks` allowed into the sequence's block table.
  void reuse(SequenceCache& cache, int32_t blocks);

  /// Releases the sequence's block with this index, if it is the last in this group's block table.
  void release_last(SequenceCache& cache, int32_t block);

 private:
  int32_t first_needed(int32_t position) const { return shape_.first_visible(position) / page_size_; }
  int32_t reserved_end(int32_t end, int32_t length) const;
  void adopt(BlockTable& table, int32_t block, const Prefix& prefix);
  void slide(BlockTable& table, int32_t position);

  PagePool& pool_;
  int32_t index_;
  GroupShape shape_;
  int32_t page_size_;
};

}  // namespace tercel
