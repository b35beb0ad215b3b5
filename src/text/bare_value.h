#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/json_scanner.h"

namespace tercel {

enum class JsonType : uint8_t { null, boolean, number, string, array, object };

/// Translates into JSON an argument whose strings need no quotes, so that `7` may be a number or a string.
/// The text is taken for JSON, or for Python's spelling of it, if it is a valid value of one of the given
/// types. Any other text is a string, which streams from the byte that rules the types out.
class BareValue {
 public:
  BareValue() = default;
  explicit BareValue(std::vector<JsonType> types);

  /// Appends to `json` whatever this byte makes certain.
  void push(char c, std::string& json);
  /// Appends the rest of the value.
  void end(std::string& json);
  /// Appends what was held back of a value that was cut short, and leaves it unclosed.
  void cut(std::string& json) const { json += held_; }

  /// Whether the next byte falls inside a JSON string, where a tag is only text.
  bool is_in_quotes() const { return !is_string_ && scanner_.in_string(); }

 private:
  bool may_be_json(char c);
  void begin_string(std::string& json);

  std::vector<JsonType> types_;
  std::string held_;   ///< the text so far, while it may be JSON
  char first_ = 0;     ///< its first byte other than white space
  size_t length_ = 0;  ///< the number of such bytes
  JsonScanner scanner_;
  bool is_string_ = false;
};

}  // namespace tercel
