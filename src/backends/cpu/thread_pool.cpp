#include "backends/cpu/thread_pool.h"

#include <hwy/cache_control.h>

#include <memory>
#include <system_error>

#include "core/check.h"

namespace tercel::cpu {
namespace {

/// Spins for about a tenth of a millisecond at most. Returns whether `done()` came true.
template <class Done>
bool spin_until(const Done& done) {
  constexpr int kSpins = 4096;
  for (int i = 0; i < kSpins; ++i) {
    if (done()) return true;
    hwy::Pause();
  }
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  try {
    for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { serve(); });
  } catch (const std::system_error& error) {
    stop();
    fail<DeviceError>("cannot start {} threads: {}", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++loops_started_;
  loops_started_.notify_all();
  for (std::thread& worker : workers_) {
    if (birthplace_.is_here()) worker.join();
    std::construct_at(&worker);  // after a fork, its handle may have passed to another thread
  }
}

void ThreadPool::run(int64_t count, const void* closure, Call call) {
  if (count <= 1 || workers_.empty() || !birthplace_.is_here()) {
    for (int64_t i = 0; i < count; ++i) call(closure, i);
    return;
  }
  const std::scoped_lock lock(one_loop_at_a_time_);
  count_ = count;
  closure_ = closure;
  call_ = call;
  unfinished_ = count;
  unclaimed_ = count;
  ++loops_started_;
  loops_started_.notify_all();
  take_tasks();
  while (!spin_until([&] { return unfinished_ == 0; })) std::this_thread::yield();
}

void ThreadPool::serve() {
  for (uint32_t seen = 0; !stopping_;) {
    if (!spin_until([&] { return loops_started_ != seen; })) loops_started_.wait(seen);
    seen = loops_started_;
    take_tasks();
  }
}

void ThreadPool::take_tasks() {
  int64_t done = 0;
  for (int64_t left = 0; (left = unclaimed_--) > 0; ++done) call_(closure_, count_ - left);
  unfinished_ -= done;
}

}  // namespace tercel::cpu
