#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

namespace tercel {

/// Follows the strings and brackets of JSON, a byte at a time. It checks nothing.
class JsonScanner {
 public:
  void push(char c) {
    if (escaped_) {
      escaped_ = false;
    } else if (in_string_) {
      escaped_ = c == '\\';
      in_string_ = c != '"';
    } else {
      in_string_ = c == '"';
      depth_ += (c == '[' || c == '{' ? 1 : 0) - (c == ']' || c == '}' ? 1 : 0);
    }
  }

  bool in_string() const { return in_string_; }
  int64_t depth() const { return depth_; }

 private:
  int64_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

/// For use before a parser, which would first spend memory on every level.
inline bool is_nested_beyond(std::string_view json, int64_t depth) {
  JsonScanner scanner;
  return std::ranges::any_of(json, [&](char c) {
    scanner.push(c);
    return scanner.depth() > depth;
  });
}

}  // namespace tercel
