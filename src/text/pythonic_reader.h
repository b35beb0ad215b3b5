#pragma once

#include <optional>
#include <string>

#include "text/call_reader.h"
#include "text/python_string.h"

namespace tercel {

/// Reads a tool call that is written as Python, such as `f(city='Brest', days=[1, 2])`, and translates its
/// arguments into a JSON object. A value is a literal of Python or of JSON. `f(**{...})` gives all the
/// arguments as one dictionary. Like `CallReader`, it takes a byte at a time, so the arguments can stream.
class PythonicReader {
 public:
  using Status = CallReader::Status;

  Status push(char c);

  const std::string& name() const { return name_; }
  /// The JSON that is new since the last call. There is none until the text is certain to be a tool call.
  std::string take_arguments();
  /// After a call breaks, the word that had been read but not yet translated.
  const std::string& leftover() const { return expects_ == Expects::equals ? keyword_ : word_; }

 private:
  enum class Expects : uint8_t { name, parenthesis, keyword, equals, value, colon, comma };

  Status push_word(char c);
  Status push_punctuation(char c);
  Status push_value(char c);
  Status push_after_value(char c);
  Status close_call();
  bool end_word();
  void begin_value();
  void end_value();

  Expects expects_ = Expects::name;
  std::string name_;
  std::string word_;  ///< the unfinished name, keyword, number or constant
  std::string keyword_;
  std::optional<PythonString> string_;
  std::string closers_;      ///< the closing bracket of each open list, tuple and dictionary
  bool is_key_ = false;      ///< the next or current value is a dictionary's key
  bool may_close_ = false;   ///< a closing bracket may take the place of the next value
  bool owes_comma_ = false;  ///< JSON allows no trailing comma, so a comma waits for the value after it
  bool has_keyword_ = false;
  bool is_unpacked_ = false;  ///< the arguments follow `**`
  std::string arguments_;
};

}  // namespace tercel
