#include "engine/page_pool.h"

#include <utility>

namespace tercel {

bool PagePool::extend(std::vector<int32_t>& pages, int64_t count) {
  if (count - std::ssize(pages) > available()) return false;
  while (std::ssize(pages) < count) pages.push_back(take());
  return true;
}

int32_t PagePool::take() {
  if (blank_.empty() && std::ssize(pages_) < total_) {
    blank_.push_back(static_cast<int32_t>(pages_.size()));
    pages_.emplace_back();
  }
  if (blank_.empty()) evict_oldest();
  const int32_t page = blank_.back();
  blank_.pop_back();
  pages_[page].users = 1;
  return page;
}

void PagePool::release(int32_t page) {
  Page& state = pages_[page];
  if (--state.users > 0) return;
  if (!state.entry) return blank_.push_back(page);
  state.place = idle_.insert(idle_.end(), page);
  if (std::ssize(idle_) > kept_) evict_oldest();
}

void PagePool::release(std::vector<int32_t>& pages) {
  for (; !pages.empty(); pages.pop_back()) release(pages.back());
}

std::optional<int32_t> PagePool::share(const PageContents& contents) {
  const auto found = index_.find(contents);
  if (found == index_.end()) return std::nullopt;
  if (Page& state = pages_[found->second]; state.users++ == 0) idle_.erase(state.place);
  return found->second;
}

void PagePool::publish(int32_t page, PageContents contents) {
  pages_[page].entry = index_.emplace(std::move(contents), page).first;
}

void PagePool::evict_oldest() {
  const int32_t page = idle_.front();
  idle_.pop_front();
  index_.erase(*std::exchange(pages_[page].entry, std::nullopt));
  blank_.push_back(page);
}

}  // namespace tercel
