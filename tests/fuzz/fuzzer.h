// A parser may refuse its input with a `tercel::Error`. Any other exception is a finding, as is a crash.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <string_view>

#include "tercel/error.h"

namespace tercel::testing {

/// Each program has its own.
void fuzz(std::string_view input);

inline void insist(bool condition, std::string_view claim) {
  if (condition) return;
  std::cerr << "It is not so that " << claim << '\n';
  std::abort();
}

template <class Read>
void unless_refused(const Read& read) try {
  read();
} catch (const Error& error) {
  insist(std::string_view(error.what()).find('\n') == std::string_view::npos, "a message is one line");
}

}  // namespace tercel::testing

// NOLINTNEXTLINE(misc-definitions-in-headers): each program has one source
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tercel::testing::fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
