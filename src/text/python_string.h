#pragma once

#include <cstdint>
#include <string>

namespace tercel {

/// Appends a byte of a string's content, with an escape if JSON needs one.
void append_to_json_string(char c, std::string& json);

/// Translates a Python string literal into a JSON string, a byte at a time. It takes single, double and
/// triple quotes, and JSON's escapes as well as Python's.
class PythonString {
 public:
  enum class Status : uint8_t {
    reading,
    complete,      ///< the byte closed the literal
    was_complete,  ///< the literal was empty, as only this byte shows: the caller must read the byte again
    broken,        ///< the byte cannot be part of the escape that it is in
  };

  /// The caller has read the first opening quote, and has written JSON's.
  explicit PythonString(char quote) : quote_(quote) {}

  /// Appends to `json` whatever this byte makes certain, including the closing quote.
  Status push(char c, std::string& json);

 private:
  Status push_content(char c, std::string& json);
  Status push_escape(char c, std::string& json);

  char quote_;
  int delimiter_ = 0;   ///< the quotes that close the literal: 1 or 3, or 0 while it is being opened
  int quotes_ = 1;      ///< in a row, so far
  std::string escape_;  ///< an unfinished escape, with its backslash
};

}  // namespace tercel
