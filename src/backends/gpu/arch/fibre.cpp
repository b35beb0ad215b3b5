#include "backends/gpu/arch/fibre.h"

#include <ucontext.h>

#include <cstdint>
#include <utility>

#include "core/host.h"

// AddressSanitizer must be told of each change of stack. Without it, these are null.
extern "C" {
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
[[gnu::weak, gnu::visibility("default")]] void __sanitizer_start_switch_fiber(void**, const void*, size_t);
[[gnu::weak, gnu::visibility("default")]] void __sanitizer_finish_switch_fiber(void*, const void**, size_t*);
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
}

namespace tercel::gpu::emulator {
namespace {

constexpr size_t kStackBytes = size_t{256} << 10;

[[gnu::noinline, gnu::no_sanitize_address]] void restore(void** registers) {
  __builtin_longjmp(registers, 1);
}

}  // namespace

Fibre::Fibre(void (*body)())
    : body_(body),
      stack_(allocate_host(kStackBytes)),
      inside_{.stack = stack_.data(), .stack_bytes = kStackBytes} {}

void Fibre::resume() { jump(outside_, inside_, !std::exchange(started_, true)); }

void Fibre::yield() { jump(inside_, outside_, false); }

[[gnu::noinline, gnu::no_sanitize_address]] void Fibre::jump(Place& from, Place& to, bool first_time) {
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  if (__builtin_setjmp(from.registers) == 0) first_time ? enter() : restore(to.registers);
  if (__sanitizer_finish_switch_fiber)
    __sanitizer_finish_switch_fiber(fake_stack, &to.stack, &to.stack_bytes);
}

[[gnu::noinline, gnu::no_sanitize_address]] void Fibre::enter() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack_.data(), .ss_flags = 0, .ss_size = kStackBytes};
  context.uc_link = nullptr;
  const auto self = reinterpret_cast<uint64_t>(this);  // makecontext passes only ints
  makecontext(&context, reinterpret_cast<void (*)()>(&start), 2, static_cast<unsigned>(self >> 32),
              static_cast<unsigned>(self));
  setcontext(&context);
}

void Fibre::start(unsigned high, unsigned low) {
  auto* self = reinterpret_cast<Fibre*>(uint64_t{high} << 32 | low);  // NOLINT(performance-no-int-to-ptr)
  Place& caller = self->outside_;
  if (__sanitizer_finish_switch_fiber)
    __sanitizer_finish_switch_fiber(nullptr, &caller.stack, &caller.stack_bytes);
  self->body_();
}

}  // namespace tercel::gpu::emulator
