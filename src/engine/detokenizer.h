#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/vocabulary.h"

namespace tercel {

/// Turns tokens into text as they come. It never gives out part of a character, or the start of what may
/// prove to be a stop string. Bytes that are not UTF-8 become U+FFFD.
class Detokenizer {
 public:
  Detokenizer(const Vocabulary& vocabulary, std::span<const int32_t> prompt, std::vector<std::string> stops);

  /// The text that this token makes certain.
  std::string push(int32_t token);
  /// What was held back, now that no more will come.
  std::string flush();

  /// Whether a stop string has appeared. The text ended before it.
  bool stopped() const { return stopped_; }

 private:
  std::string_view piece(int32_t token) const;
  void decode(bool at_end);
  std::string release(bool at_end);

  const Vocabulary* vocabulary_;
  std::vector<std::string> stops_;
  std::string bytes_;  ///< the start of a character
  std::string text_;   ///< the start of a stop string
  bool drops_space_;
  bool stopped_ = false;
};

}  // namespace tercel
