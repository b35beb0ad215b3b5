#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "core/fork.h"

namespace tercel::cpu {

constexpr int64_t kCacheLine = 64;

/// Workers for many short parallel loops: they spin between loops that follow closely, and otherwise sleep.
/// The child of a fork has none of them, so there each caller works alone.
class ThreadPool {
 public:
  /// `threads` counts the caller, which works too.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  /// Calls `body(i)` once for each i below `count`, and returns when all are done. It must not throw.
  template <class Body>
  void for_each(int64_t count, const Body& body) {
    run(count, &body, [](const void* closure, int64_t i) { (*static_cast<const Body*>(closure))(i); });
  }

  /// Likewise, but a thread takes neighbouring indices, so that what it fetches ahead in one call serves its
  /// next. The runs get shorter toward the end, where they would leave other threads waiting.
  template <class Body>
  void for_each_in_runs(int64_t count, const Body& body) {
    const int64_t runs = std::min(count, int64_t{8} * threads());
    const auto left_at = [&](int64_t run) {
      return (count - runs) * (runs - run) * (runs - run) / (runs * runs) + runs - run;
    };
    for_each(runs, [&](int64_t run) {
      for (int64_t i = count - left_at(run); i < count - left_at(run + 1); ++i) body(i);
    });
  }

 private:
  using Call = void (*)(const void* closure, int64_t index);

  void run(int64_t count, const void* closure, Call call);
  void serve();
  void take_tasks();
  void stop();

  // A loop starts when `unclaimed_` turns positive and ends when `unfinished_` is zero. A worker that
  // wakes late finds nothing to claim, so nobody ever waits for one.
  alignas(kCacheLine) std::atomic<int64_t> unclaimed_ = 0;
  alignas(kCacheLine) std::atomic<int64_t> unfinished_ = 0;
  alignas(kCacheLine) std::atomic<uint32_t> loops_started_ = 0;
  std::atomic<bool> stopping_ = false;
  int64_t count_ = 0;
  const void* closure_ = nullptr;
  Call call_ = nullptr;

  std::mutex one_loop_at_a_time_;
  std::vector<std::thread> workers_;
  Birthplace birthplace_;
};

}  // namespace tercel::cpu
