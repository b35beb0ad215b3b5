#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/json_scanner.h"
#include "text/reply_part.h"

namespace tercel {

struct HarmonyFormat {
  /// Where the prompt ends.
  enum class Start : uint8_t {
    header,   ///< after `<|start|>assistant`
    thought,  ///< inside a message on the analysis channel
    answer,   ///< inside a message on the final channel
  };

  Start start = Start::header;
  bool may_call = false;
  std::vector<std::string> tools;  ///< these are called even if the recipient lacks `functions.`
};

/// A streaming parser for Harmony, the format of gpt-oss. A reply is a series of messages, such as
/// `<|start|>assistant<|channel|>final<|message|>Hi<|end|>`, and each header says what its message is:
/// - A message to a function is a call, on any channel.
/// - The final channel is content, and so is commentary that has no recipient.
/// - The analysis channel is reasoning, and so is a message to a recipient that nobody can answer for.
///
/// A line break joins messages of one kind. Like `ReplyParser` it works a byte at a time, so the result
/// cannot depend on how the text was chunked.
class HarmonyParser {
 public:
  explicit HarmonyParser(HarmonyFormat format);

  /// Returns the parts that no later text can change. If `text` ends on a character boundary, so do they.
  std::vector<ReplyPart> push(std::string_view text);
  /// Ends the reply, and returns the text that was held back.
  std::vector<ReplyPart> finish();

 private:
  using Kind = ReplyPart::Kind;

  void read_header(char c);
  void read_body(char c);
  void begin_body(std::string_view header);
  void reread_as_body();
  void end_body();
  void emit(char c);
  std::string_view callee_of(std::string_view recipient) const;

  HarmonyFormat format_;
  bool is_in_header_;
  std::string held_;  ///< the header so far, or the end of a body that may prove to be markers
  Kind kind_;         ///< of the body
  bool is_empty_ = true;
  bool is_json_ = false;  ///< the body starts as JSON does, so a marker inside one of its strings is text
  JsonScanner scanner_;
  bool has_content_ = false;
  bool has_reasoning_ = false;
  std::vector<ReplyPart> parts_;
};

}  // namespace tercel
