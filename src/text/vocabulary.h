#pragma once

#include <optional>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "models/model_files.h"

namespace tercel {

/// The bytes that each token stands for.
struct Vocabulary {
  struct AddedToken {
    std::string text;
    bool special = false;
    bool only_if_new = false;  ///< if the token has already been added, it keeps its flags
  };

  /// From a checkpoint's tokenizer.json, with the tokens that its other files add. Empty if it has none.
  static Vocabulary load(const ModelFiles& files, std::string_view end_token_text);

  /// From a tokenizer.json whose decoder is byte-level or in SentencePiece's style. Each of `added` keeps its
  /// id there, or takes the next free one, as in transformers and python/tercel/prompts/tokenizer_source.py.
  static Vocabulary read(const Settings& tokenizer, std::string_view end_token_text = {},
                         std::span<const AddedToken> added = {});

  /// Empty for a token that is not defined.
  std::string_view spelling(int32_t token) const {
    return token >= 0 && token < std::ssize(pieces) ? pieces[token] : std::string_view();
  }

  std::vector<std::string> pieces;
  std::unordered_set<int32_t> special;  ///< special tokens, which decoded text leaves out by default
  bool marks_first_word = false;        ///< the tokenizer adds a space before a text, which decoding removes
  std::optional<int32_t> end_token;     ///< the one spelled `end_token_text`
};

}  // namespace tercel
