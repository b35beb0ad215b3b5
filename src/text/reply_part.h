#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tercel {

struct ReplyPart {
  enum class Kind : uint8_t {
    content,
    reasoning,
    call,       ///< the whole name of a new call
    arguments,  ///< of the latest call
  };

  Kind kind;
  std::string text;
};

/// Adds the text to the last part if it continues that one, and otherwise as a new part.
inline void append_part(std::vector<ReplyPart>& parts, ReplyPart::Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (parts.empty() || parts.back().kind != kind || kind == ReplyPart::Kind::call) parts.push_back({kind});
  parts.back().text += text;
}

}  // namespace tercel
