#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "replies/call_reader.h"

namespace tercel {

/// How a model sets its reasoning and its tool calls apart from the rest of a reply.
struct ReplyFormat {
  enum class Thinking : uint8_t {
    none,
    optional,  ///< the reply may start with <think>...</think>
    begun,     ///< the prompt ends with <think>
  };
  enum class Calls : uint8_t {
    none,
    tagged,  ///< Qwen's: each between <tool_call> and </tool_call>, anywhere
    bare,    ///< Llama 3's: the reply starts with them
  };

  Thinking thinking = Thinking::none;
  Calls calls = Calls::none;
  std::vector<std::string> tools;  ///< a bare object that names none of these is only content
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
  enum class State : uint8_t { opening, reasoning, between, content, call };
  using Kind = ReplyPart::Kind;

  void read(char c);
  void read_opening(char c);
  void read_between(char c);
  bool read_until(char c, std::string_view tag, Kind kind);
  void read_call(char c);
  void enter(State state);
  void begin_call();
  void end_call();
  void reread_as(State state);
  void emit(Kind kind, std::string_view text);

  ReplyFormat format_;
  State state_ = State::between;
  std::string held_;   ///< what may yet prove to be content
  size_t spaces_ = 0;  ///< so much of it is white space, and the rest is the start of a tag
  bool follows_tag_ = false;
  bool follows_call_ = false;
  CallReader call_;
  bool is_announced_ = false;
  bool has_arguments_ = false;
  std::vector<ReplyPart> parts_;
};

}  // namespace tercel
