#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <span>
#include <vector>

#include "cache/prefix_tree.h"

namespace tercel {

/// Hands out the KV cache's pages to all its groups, a block at a time. A block's id is its first page.
///
/// A block that was published under a prefix can be shared, and stays cached after its last user releases it.
/// Such idle blocks are evicted in LRU order when their pages are needed. The pool reuses a free page before
/// it touches a new one, so on the host no more memory is committed than the pages in use and those kept.
class PagePool {
 public:
  /// `trim` keeps at most `kept` pages in cached blocks that nobody uses.
  PagePool(PrefixTree& prefixes, int32_t pages, int32_t kept)
      : prefixes_(prefixes), total_(pages), kept_(kept) {}

  int64_t total() const { return total_; }
  /// The free pages, and those that eviction could free.
  int64_t available() const { return total_ - std::ssize(pages_) + std::ssize(free_) + idle_pages_; }

  /// Allocates a block, and fills `pages` with its pages. The caller must have checked `available`.
  void allocate(std::span<int32_t> pages);
  /// Adds a reference to a published block, and fills `pages` with its pages.
  void share(int32_t block, std::span<int32_t> pages);
  /// Enters a block in the prefix cache. It must not be written again.
  void publish(int32_t block, Prefix& prefix, int32_t group);
  /// Drops a reference. Steps run in order on one stream, so a block may go to a new owner while an earlier
  /// step still uses it. This never evicts, so a cached block that the caller has just looked up is still
  /// there afterwards.
  void release(int32_t block);
  /// Evicts idle blocks until they take at most `kept` pages.
  void trim();

 private:
  static constexpr int32_t kEnd = -1;

  struct Page {
    int32_t next = kEnd;  ///< in the same block

    // The rest describes a block, and is set only in its first page.
    int32_t size = 0;
    int32_t users = 0;
    int32_t group = 0;
    Prefix* prefix = nullptr;            ///< if it is published
    std::list<int32_t>::iterator place;  ///< in `idle_`, if it is published and has no users
  };

  int32_t take_page();
  void free_pages(int32_t block);
  void evict_oldest();

  PrefixTree& prefixes_;
  int32_t total_;
  int32_t kept_;
  std::deque<Page> pages_;  ///< only those that have ever been allocated
  std::vector<int32_t> free_;
  std::list<int32_t> idle_;  ///< the LRU list of cached blocks that have no users, oldest first
  int64_t idle_pages_ = 0;
};

}  // namespace tercel
