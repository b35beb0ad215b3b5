#pragma once

#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "checkpoint/settings.h"

namespace tercel {

/// The bytes that each token stands for.
struct Vocabulary {
  /// From a tokenizer.json whose decoder is byte-level or in SentencePiece's style.
  static Vocabulary read(const Settings& tokenizer, std::string_view end_token_text = {});

  /// Empty for a token that is not defined.
  std::string_view spelling(int32_t token) const {
    return token >= 0 && token < std::ssize(pieces) ? pieces[token] : std::string_view();
  }

  std::vector<std::string> pieces;
  std::unordered_set<int32_t> special;  ///< markers, which are not part of a text
  bool marks_first_word = false;        ///< a text's first token starts with a space that is not part of it
  std::optional<int32_t> end_token;     ///< the one spelled `end_token_text`
};

}  // namespace tercel
