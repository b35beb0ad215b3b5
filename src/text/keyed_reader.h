#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "text/bare_value.h"
#include "text/call_reader.h"

namespace tercel {

/// The tags of a call that gives each argument as a key and a bare value. White space may come between them.
struct KeyedSyntax {
  std::string name_open;  ///< may be empty, and then so are `name_close` and `end`
  std::string name_close;
  std::string key_open;
  std::string key_close;
  std::string value_open;  ///< if it is empty, a value has lines of its own, whose outer breaks are dropped
  std::string value_close;
  std::string end;  ///< follows the last argument
};

/// For each tool and each of its keys, the types that `BareValue` looks for. Other keys may have any type.
struct ArgumentTypes {
  std::map<std::string, std::map<std::string, std::vector<JsonType>>> by_tool;
};

/// Reads a call such as `<function=f><parameter=a>1</parameter></function>`, or such as
/// `f<arg_key>a</arg_key><arg_value>1</arg_value>`, and translates its arguments into a JSON object. Like
/// `CallReader`, it takes a byte at a time, so the arguments can stream.
class KeyedReader {
 public:
  using Status = CallReader::Status;

  KeyedReader() = default;
  /// `close` is the tag after the whole call, which ends it even if `syntax.end` has not come.
  KeyedReader(KeyedSyntax syntax, std::string close, std::shared_ptr<const ArgumentTypes> types);

  Status push(char c);
  /// Releases what was held back of a call that was cut short.
  void cut();

  const std::string& name() const { return name_; }
  /// The JSON that is new since the last call. There is none until the text is certain to be a tool call.
  std::string take_arguments();
  /// After a call breaks, the text that had been read but not yet translated.
  const std::string& leftover() const { return held_; }

 private:
  enum class Expects : uint8_t { name_open, name, argument, key, value_open, line_break, value };
  /// Whether a text is a tag that opens an argument or ends the call, or may yet become one.
  enum class Boundary : uint8_t { none, partial, key, end };

  Status push_tag(char c, std::string_view tag, Expects next);
  Status push_name(char c);
  Status push_argument(char c);
  Status push_key(char c);
  Status push_value(char c);
  Status cross(Boundary boundary);
  Boundary boundary_of(std::string_view text) const;
  Boundary boundary_after_value(std::string_view text) const;
  std::vector<JsonType> types_of(const std::string& key) const;

  KeyedSyntax syntax_;
  std::string close_;
  std::shared_ptr<const ArgumentTypes> types_;
  Expects expects_ = Expects::name;
  std::string name_;
  std::string held_;  ///< an unfinished tag or key, or the end of a value that may prove to be tags
  BareValue value_;
  bool has_key_ = false;
  std::string arguments_;
};

}  // namespace tercel
