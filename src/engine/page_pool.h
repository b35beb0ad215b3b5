#pragma once

#include <cstdint>
#include <vector>

namespace tercel {

/// Hands out the cache's pages. It reuses a page before it touches a new one, so on the host only as much
/// memory is committed as was ever in use at once.
class PagePool {
 public:
  explicit PagePool(int32_t pages) : total_(pages) {}

  int64_t total() const { return total_; }
  int64_t available() const { return total_ - touched_ + std::ssize(returned_); }

  /// Adds to `pages` until it has `count`. If there are too few, it adds none and returns false.
  bool extend(std::vector<int32_t>& pages, int64_t count) {
    if (count - std::ssize(pages) > available()) return false;
    while (std::ssize(pages) < count) {
      if (returned_.empty()) returned_.push_back(touched_++);
      pages.push_back(returned_.back());
      returned_.pop_back();
    }
    return true;
  }

  /// Steps run in order on one stream, so a page may go to a new owner while a step still uses it.
  void release(std::vector<int32_t>& pages) {
    returned_.insert(returned_.end(), pages.rbegin(), pages.rend());
    pages.clear();
  }

 private:
  int32_t total_;
  int32_t touched_ = 0;
  std::vector<int32_t> returned_;
};

}  // namespace tercel
