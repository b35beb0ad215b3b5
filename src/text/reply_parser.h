#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/call_reader.h"

namespace tercel {

/// How a model sets its reasoning apart from its answer. No tag may repeat its first character.
struct ThoughtSyntax {
  enum class Start : uint8_t {
    never,
    optional,  ///< the reply may start with `open`
    begun,     ///< the prompt ends with `open`
    resumed,   ///< the prompt ends in the middle of a thought, so the reply's first white space counts
  };

  Start start = Start::never;
  std::string open;
  std::string close;
};

/// How a model writes its tool calls: `open`, a body, and `close`, which may be empty.
struct CallSyntax {
  enum class Body : uint8_t {
    none,    ///< the reply has no calls
    object,  ///< {"name": ..., "arguments": ...}
    bare,    ///< the same object, for which `open` is optional
    list,    ///< a JSON list of such objects
    named,   ///< the name, perhaps `id_mark` and an id, `arguments_mark`, and the arguments
  };

  Body body = Body::none;
  std::string open;
  std::string close;
  std::string id_mark;
  std::string arguments_mark;
};

struct ReplyFormat {
  ThoughtSyntax thoughts;
  CallSyntax calls;
  std::vector<std::string> tools;  ///< a bare object that names none of these is only content
  /// A grammar checks a bare call's arguments from its name on, so an object that has them first is content.
  bool name_comes_first = false;
};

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

/// Sorts a reply's text into parts as it comes. It works a byte at a time, so the result cannot depend on how
/// the text was cut. The white space around tags is dropped. What starts like a call but names no tool is
/// content.
class ReplyParser {
 public:
  explicit ReplyParser(ReplyFormat format);

  /// The parts that this text makes certain. Given whole characters, it gives whole characters.
  std::vector<ReplyPart> push(std::string_view text);
  /// What was held back, now that no more will come.
  std::vector<ReplyPart> finish();

 private:
  enum class State : uint8_t {
    opening,     ///< at the very start, where reasoning may begin
    reasoning,   ///< inside a thought
    between,     ///< before the content and after each call
    content,     ///< ordinary text, in which a call may begin
    name,        ///< after the opening tag of a named call
    call,        ///< inside a call's JSON
    other_json,  ///< inside a bare object that is no call, whose members are no calls either
  };
  using Body = CallSyntax::Body;
  using Kind = ReplyPart::Kind;

  void read(char c);
  void read_opening(char c);
  void read_between(char c);
  void read_content(char c);
  void read_name(char c);
  void read_call(char c);
  void read_other_json(char c);
  bool read_until(char c, std::string_view tag, Kind kind);
  bool is_separator(char c) const;
  bool is_other_json() const;
  void enter(State state);
  void begin_call();
  void announce_call();
  void end_call();
  void flush(Kind kind);
  void reread_as(State state);
  void emit(Kind kind, std::string_view text);

  ReplyFormat format_;
  State state_ = State::between;
  std::string held_;   ///< what may yet prove to be content
  size_t spaces_ = 0;  ///< so much of it is white space, and the rest is the start of a tag or a call
  bool follows_tag_ = false;
  bool follows_call_ = false;
  bool is_in_text_ = false;  ///< there has been content, so a bare object needs arguments to be a call
  bool is_in_list_ = false;
  CallReader call_;
  bool is_announced_ = false;
  bool has_arguments_ = false;
  std::vector<ReplyPart> parts_;
};

}  // namespace tercel
