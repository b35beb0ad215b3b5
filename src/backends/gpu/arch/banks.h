// The banks of gfx942's shared memory: 32, each four bytes wide.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

namespace tercel::gpu::emulator {

/// What one lane does in an instruction.
struct Access {
  static constexpr int32_t kIdle = -1;

  int32_t offset;
  int16_t bytes;
  bool is_write;
};

/// Lanes are served in groups of 128 bytes. Those of a 16-byte read are {0-3, 20-23}, {4-7, 16-19}, and so
/// on.
constexpr int group_of(int lane, const Access& access) {
  if (access.bytes < 16 || access.is_write) return lane / (128 / std::max<int>(access.bytes, 4));
  return lane / 32 * 4 + (lane % 16 / 4 ^ lane / 16 % 2);
}

/// The cycles that an instruction loses because lanes of a group want different words of one bank.
inline int conflicts_among(std::span<const Access> lanes) {
  constexpr int kBanks = 32;
  constexpr int kMostGroups = 8;
  std::array<std::array<int32_t, kBanks>, kMostGroups> counts{};
  std::array<std::array<std::array<int32_t, kBanks>, kBanks>, kMostGroups>
      words;  // as far as they are counted
  for (int lane = 0; lane < std::ssize(lanes); ++lane) {
    const Access& access = lanes[lane];
    const int group = group_of(lane, access);
    for (int32_t word = access.offset / 4;
         access.offset != Access::kIdle && 4 * word < access.offset + access.bytes; ++word) {
      int32_t& count = counts[group][word % kBanks];
      int32_t* seen = words[group][word % kBanks].data();
      if (std::find(seen, seen + count, word) == seen + count) seen[count++] = word;
    }
  }
  int lost = 0;
  for (const auto& group : counts) lost += std::max(std::ranges::max(group) - 1, 0);
  return lost;
}

struct BankCounts {
  int64_t instructions = 0;
  int64_t conflicts = 0;
};

}  // namespace tercel::gpu::emulator
