#pragma once

#include <compare>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace tercel {

/// What a full page holds. Pages are looked up by comparing all of this: there is no hash that could collide.
struct PageContents {
  static constexpr int32_t kFirst = -1;

  int32_t previous = kFirst;  ///< the page that holds the tokens before these
  std::string salt;           ///< of a first page
  std::vector<int32_t> tokens;

  auto operator<=>(const PageContents&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
};

/// Hands out the cache's pages, and is its prefix cache: a page that was published can be found by its
/// contents, shared, and outlive its users. It takes a blank page before it touches a new one, so on the host
/// no more memory is committed than the pages in use and those kept.
///
/// Whoever holds a page holds those before it, and releases them last. So a page is evicted before the one
/// that it names as `previous`, and that number never comes to mean other tokens.
class PagePool {
 public:
  /// Of the published pages that nobody uses, it keeps the latest `kept`, until their room is needed.
  PagePool(int32_t pages, int32_t kept) : total_(pages), kept_(kept) {}

  int64_t total() const { return total_; }
  int64_t available() const { return total_ - std::ssize(pages_) + std::ssize(blank_) + std::ssize(idle_); }

  /// Adds blank pages to `pages` until it has `count`. If there are too few, it adds none and returns false.
  bool extend(std::vector<int32_t>& pages, int64_t count);
  /// Steps run in order on one stream, so a page may go to a new owner while a step still uses it.
  void release(int32_t page);
  void release(std::vector<int32_t>& pages);

  /// The published page with these contents, which the caller then holds too.
  std::optional<int32_t> share(const PageContents& contents);
  /// The page must not be written again.
  void publish(int32_t page, PageContents contents);

 private:
  using Index = std::map<PageContents, int32_t>;

  struct Page {
    int32_t users = 0;
    std::optional<Index::iterator> entry;  ///< if it is published
    std::list<int32_t>::iterator place;    ///< in `idle_`, if it is published and has no users
  };

  int32_t take();
  void evict_oldest();

  int32_t total_;
  int32_t kept_;
  std::vector<Page> pages_;  ///< those that were ever touched
  std::vector<int32_t> blank_;
  std::list<int32_t> idle_;  ///< the longest unused first
  Index index_;
};

}  // namespace tercel
