// Most changes of a byte only break JSON's syntax. So half of the mutations put an awkward value in place of
// another.
#pragma once

#include <algorithm>
#include <cstdint>
#include <random>
#include <string>

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

// NOLINTNEXTLINE(misc-definitions-in-headers): each program has one source
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  constexpr const char* kValues[] = {"null",
                                     "true",
                                     "false",
                                     "[]",
                                     "{}",
                                     R"("")",
                                     R"("\n\u0000")",
                                     "-1",
                                     "0",
                                     "1",
                                     "2",
                                     "3",
                                     "0.5",
                                     "1e-320",
                                     "1e-30",
                                     "1e30",
                                     "1e308",
                                     "256",
                                     "4194304",
                                     "16777216",
                                     "2147483647",
                                     "281474976710656",
                                     "18446744073709551615"};
  std::minstd_rand random(seed);
  std::string text(data, data + size);
  const size_t before = text.find_first_of(":[,", random() % (size + 1));
  const size_t after = text.find_first_of(",]}", before + 1);
  if (random() % 2 == 0 || before == std::string::npos || after == std::string::npos)
    return LLVMFuzzerMutate(data, size, most);
  const std::string value =
      random() % 4 == 0 ? std::to_string(random() % 300) : kValues[random() % std::size(kValues)];
  text.replace(before + 1, after - before - 1, value);
  text.resize(std::min(text.size(), most));
  std::ranges::copy(text, data);
  return text.size();
}
