#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/settings.h"

namespace tercel {

/// The bytes that each token stands for.
struct Vocabulary {
  /// From a tokenizer.json whose decoder is byte-level or in SentencePiece's style.
  static Vocabulary read(const Settings& tokenizer, std::string_view end_token_text = {});

  std::vector<std::string> pieces;   ///< empty for a special token, which is never shown
  bool marks_first_word = false;     ///< a text's first token starts with a space that is not part of it
  std::optional<int32_t> end_token;  ///< the one spelled `end_token_text`
};

}  // namespace tercel
