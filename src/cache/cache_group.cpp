#include "cache/cache_group.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace tercel {

int64_t CacheGroup::pages_to_finish(const SequenceCache& cache, int32_t length, int32_t step_tokens) const {
  const BlockTable& table = cache.tables[index_];
  const int64_t peak = shape_.peak_blocks(length - table.first * page_size_, step_tokens, page_size_);
  return std::max<int64_t>(peak * shape_.bundles - std::ssize(table.pages), 0);
}

/// Full attention reserves for all the known tokens at once, because a prefill that could not finish would
/// only waste its first chunks. A window reserves one chunk at a time, since it frees as much as it takes.
int32_t CacheGroup::reserved_end(int32_t end, int32_t length) const {
  return ceil_div(shape_.window > 0 ? end : length, page_size_);
}

int64_t CacheGroup::pages_to_reserve(const SequenceCache& cache, int32_t end, int32_t length) const {
  return int64_t{shape_.bundles} * std::max(reserved_end(end, length) - cache.tables[index_].end(), 0);
}

void CacheGroup::reserve(SequenceCache& cache, int32_t end, int32_t length) {
  BlockTable& table = cache.tables[index_];
  for (int32_t block = table.end(); block < reserved_end(end, length); ++block) {
    table.pages.resize(table.pages.size() + shape_.bundles);
    pool_.allocate(table.pages_of(block));
  }
}

void CacheGroup::commit(SequenceCache& cache, int32_t blocks, int32_t computed) {
  BlockTable& table = cache.tables[index_];
  for (int32_t block = std::max(cache.published, table.first); block < blocks; ++block) {
    Prefix& prefix = *cache.prefixes[block];
    if (prefix.blocks[index_] == kNoBlock) {
      pool_.publish(table.page(block, 0), prefix, index_);
    } else {
      adopt(table, block, prefix);  // another sequence computed it first, and one copy is enough
    }
  }
  slide(table, computed);
}

int32_t CacheGroup::reusable_blocks(const SequenceCache& cache, int32_t most) const {
  int32_t longest = cache.published;
  int32_t last_missing = -1;
  for (int32_t block = cache.published; block < most; ++block) {
    if (cache.prefixes[block]->blocks[index_] == kNoBlock) {
      if (shape_.window == 0) break;
      last_missing = block;
    } else if (last_missing < first_needed((block + 1) * page_size_)) {
      longest = block + 1;
    }
  }
  return longest;
}

void CacheGroup::reuse(SequenceCache& cache, int32_t blocks) {
  BlockTable& table = cache.tables[index_];
  slide(table, blocks * page_size_);
  for (int32_t block = std::max(cache.published, table.first); block < blocks; ++block)
    adopt(table, block, *cache.prefixes[block]);
}

void CacheGroup::release_last(SequenceCache& cache, int32_t block) {
  BlockTable& table = cache.tables[index_];
  if (table.pages.empty() || block != table.end() - 1) return;
  pool_.release(table.page(block, 0));
  table.pages.resize(table.pages.size() - shape_.bundles);
}

/// Puts the prefix's cached block in the table, in place of the sequence's own or after its last.
void CacheGroup::adopt(BlockTable& table, int32_t block, const Prefix& prefix) {
  if (block < table.end()) {
    pool_.release(table.page(block, 0));
  } else {
    table.pages.resize(table.pages.size() + shape_.bundles);
  }
  pool_.share(prefix.blocks[index_], table.pages_of(block));
}

/// Frees the blocks that lie wholly before the window of the query at `position`.
void CacheGroup::slide(BlockTable& table, int32_t position) {
  const int32_t first = first_needed(position);
  if (first <= table.first) return;
  const int32_t freed = std::min(first, table.end()) - table.first;
  for (int32_t i = 0; i < freed; ++i) pool_.release(table.page(table.first + i, 0));
  table.pages.erase(table.pages.begin(), table.pages.begin() + int64_t{freed} * shape_.bundles);
  table.first = first;
}

}  // namespace tercel
