#include "cache/page_pool.h"

namespace tercel {

void PagePool::allocate(std::span<int32_t> pages) {
  for (int32_t& page : pages) page = take_page();
  for (size_t i = 1; i < pages.size(); ++i) pages_[pages[i - 1]].next = pages[i];
  pages_[pages[0]].size = static_cast<int32_t>(pages.size());
  pages_[pages[0]].users = 1;
}

void PagePool::share(int32_t block, std::span<int32_t> pages) {
  if (Page& state = pages_[block]; state.users++ == 0) {
    idle_.erase(state.place);
    idle_pages_ -= state.size;
  }
  pages[0] = block;
  for (size_t i = 1; i < pages.size(); ++i) pages[i] = pages_[pages[i - 1]].next;
}

void PagePool::publish(int32_t block, Prefix& prefix, int32_t group) {
  prefixes_.hold(prefix);
  prefix.blocks[group] = block;
  pages_[block].prefix = &prefix;
  pages_[block].group = group;
}

void PagePool::release(int32_t block) {
  Page& state = pages_[block];
  if (--state.users > 0) return;
  if (!state.prefix) return free_pages(block);
  state.place = idle_.insert(idle_.end(), block);
  idle_pages_ += state.size;
}

void PagePool::trim() {
  while (idle_pages_ > kept_) evict_oldest();
}

int32_t PagePool::take_page() {
  if (free_.empty() && std::ssize(pages_) < total_) {
    pages_.emplace_back();
    return static_cast<int32_t>(pages_.size() - 1);
  }
  if (free_.empty()) evict_oldest();
  const int32_t page = free_.back();
  free_.pop_back();
  pages_[page] = {};
  return page;
}

void PagePool::free_pages(int32_t block) {
  for (int32_t page = block; page != kEnd; page = pages_[page].next) free_.push_back(page);
}

void PagePool::evict_oldest() {
  const int32_t block = idle_.front();
  const Page& state = pages_[block];
  idle_.pop_front();
  idle_pages_ -= state.size;
  state.prefix->blocks[state.group] = kNoBlock;
  prefixes_.release(*state.prefix);
  free_pages(block);
}

}  // namespace tercel
