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

  /// The most pages that the sequence must gain on its way to `length` tokens.
  int64_t pages_to_finish(const SequenceCache& cache, int32_t length, int32_t step_tokens) const;
  /// The pages that `reserve` would take.
  int64_t pages_to_reserve(const SequenceCache& cache, int32_t end, int32_t length) const;
  /// Makes room for a step that computes the tokens up to `end`, of the `length` that are known.
  void reserve(SequenceCache& cache, int32_t end, int32_t length);

  /// Publishes the sequence's first `blocks`, and frees those that no query from `computed` on can see.
  void commit(SequenceCache& cache, int32_t blocks, int32_t computed);

  /// The longest prefix, of at most `most` blocks, after which this group could resume. It is never shorter
  /// than the blocks that the sequence has published.
  int32_t reusable_blocks(const SequenceCache& cache, int32_t most) const;
  /// Takes from the prefix cache what is needed to resume after a prefix that `reusable_blocks` allowed.
  void reuse(SequenceCache& cache, int32_t blocks);

  /// Gives up the block at this place in the sequence, if it is the last that the group holds.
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
