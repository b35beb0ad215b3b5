// The child of a fork inherits objects, but not the threads that served them or held their locks.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <string_view>

namespace tercel {

/// As `getpid`, without the system call.
pid_t this_process();

/// The process in which it was made.
class Birthplace {
 public:
  bool is_here() const { return process_ == this_process(); }
  /// Throws `Error` in any other process. The message starts with `event`, such as "the model was loaded".
  void require_here(std::string_view event, std::string_view remedy) const;

 private:
  pid_t process_ = this_process();
};

/// A mutex that is free in the child of a fork, whoever held it in the parent. What it guards must be usable
/// half written, as scratch memory is.
class ForkSafeMutex {
 public:
  void lock() {
    for (const pid_t self = this_process(); holder_.exchange(self) == self;) holder_.wait(self);
  }
  void unlock() {
    holder_ = 0;
    holder_.notify_one();
  }

 private:
  std::atomic<pid_t> holder_ = 0;
};

/// For `Birthplace::require_here`: neither CUDA nor HIP can be used on both sides of a fork.
constexpr std::string_view kSpawnInstead = "start the child with `spawn`, or fork before using the GPU";

}  // namespace tercel
