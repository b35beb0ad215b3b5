#include "core/check.h"

#include <array>

namespace tercel {

std::string format_bytes(uint64_t bytes) {
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  if (bytes < 1024) return fmt::format("{} bytes", bytes);
  double size = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return fmt::format("{:.1f} {}", size, kUnits[unit]);
}

std::string quote(std::string_view text) {
  constexpr size_t kLongest = 120;
  std::string quoted = "'";
  for (const unsigned char byte : text.substr(0, kLongest)) {
    if (byte < ' ' || byte > '~') {
      quoted += fmt::format("\\x{:02x}", byte);
    } else {
      quoted += static_cast<char>(byte);
    }
  }
  return quoted + (text.size() > kLongest ? "...'" : "'");
}

}  // namespace tercel
