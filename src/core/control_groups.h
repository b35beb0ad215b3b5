// The limits that Linux's cgroups, v1 and v2, put on this process.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

namespace tercel {

/// A limit may be set on the process's own group or on any group above it, and the tightest holds.
class ControlGroups {
 public:
  /// `root` holds `proc` and `sys`.
  explicit ControlGroups(std::filesystem::path root = "/") : root_(std::move(root)) {}

  /// The CPU quota, in whole processors, rounded up.
  std::optional<int64_t> processors() const;
  /// Bytes left under the memory limit. The page cache gives way, so only anonymous memory counts as used.
  std::optional<int64_t> memory_headroom() const;

 private:
  std::vector<std::filesystem::path> folders(std::string_view controller) const;

  std::filesystem::path root_;
};

/// The number after the word `key` in one of the kernel's files, or with no key the number that starts it.
std::optional<int64_t> read_number(const std::filesystem::path& path, std::string_view key = {});

}  // namespace tercel
