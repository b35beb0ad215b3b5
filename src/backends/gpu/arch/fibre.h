#pragma once

#include <cstddef>

#include "tercel/backend.h"

namespace tercel::gpu::emulator {

/// A stack of its own, on which a function runs until it chooses to yield.
class Fibre {
 public:
  /// `body` must never return.
  explicit Fibre(void (*body)());

  /// Runs the fibre until it yields.
  void resume();
  /// Called on the fibre: returns from `resume`.
  void yield();

 private:
  /// A suspended stack. The compiler's own jumps cost a few instructions, where swapcontext is a system call.
  struct Place {
    void* registers[5] = {};
    const void* stack = nullptr;
    size_t stack_bytes = 0;
  };

  static void start(unsigned high, unsigned low);
  void enter();
  void jump(Place& from, Place& to, bool first_time);

  void (*body_)();
  Buffer stack_;
  Place inside_;
  Place outside_;
  bool started_ = false;
};

}  // namespace tercel::gpu::emulator
