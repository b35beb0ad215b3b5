#pragma once

#include <span>
#include <string>
#include <vector>

#include "cache/cache_group.h"

namespace tercel {

/// The scheduler's view of the KV cache. It puts each question to every cache group, and all the groups draw
/// on one pool of pages. It touches no device.
class CacheManager {
 public:
  /// With no `kept_pages` there is no prefix cache, and no block is ever shared.
  CacheManager(const std::vector<GroupShape>& groups, int32_t pages, int32_t page_size, int32_t kept_pages);
  CacheManager(const CacheManager&) = delete;
  CacheManager& operator=(const CacheManager&) = delete;

  const PagePool& pool() const { return pool_; }
  const PrefixTree& prefixes() const { return prefixes_; }

  /// The state of a new sequence, which must go to `close` in the end.
  SequenceCache open() const;
  void close(SequenceCache& cache);

  /// The most pages that the sequence must gain on its way to `length` tokens.
  int64_t pages_to_finish(const SequenceCache& cache, int32_t length, int32_t step_tokens) const;
  /// Makes room for a step that computes the tokens up to `end`, of the `length` that are known. If there are
  /// too few pages, it takes none and returns false.
  bool reserve(SequenceCache& cache, int32_t end, int32_t length);

  /// Enters the whole blocks among the `computed` tokens in the prefix cache, and frees the blocks that have
  /// slid out of their window. A negative token is not known yet.
  ///
  /// The steps that compute those tokens must all have been launched. Otherwise another sequence could read
  /// a block in the step that writes it, and a GPU prefetches old keys before the new ones are stored.
  void commit(SequenceCache& cache, std::span<const int32_t> tokens, const std::string& salt,
              int32_t computed);
  /// Skips ahead to the longest prefix of at most `most` tokens that every group has cached. It follows a
  /// `commit` of the same `computed`, and returns what that count now is.
  int32_t reuse(SequenceCache& cache, int32_t computed, int32_t most);

  /// Gives up all the sequence's blocks, so that it starts again from its first token.
  void release(SequenceCache& cache);

 private:
  void name_prefixes(SequenceCache& cache, std::span<const int32_t> tokens, const std::string& salt);

  int32_t page_size_;
  bool caches_prefixes_;
  PrefixTree prefixes_;
  PagePool pool_;
  std::vector<CacheGroup> groups_;
};

}  // namespace tercel
