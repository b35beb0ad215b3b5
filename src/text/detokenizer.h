#pragma once

#include <string>
#include <vector>

#include "tercel/request.h"
#include "text/vocabulary.h"

namespace tercel {

/// Turns tokens into text as they come. It never gives out part of a character, or the start of what may
/// prove to be a stop string. Bytes that are not UTF-8 become U+FFFD.
class Detokenizer {
 public:
  Detokenizer(const Vocabulary& vocabulary, const Request& request);

  /// The text that this token makes certain. Unless it `may_stop`, no stop string that ends in it counts.
  std::string push(int32_t token, bool may_stop = true);
  /// What was held back, now that no more will come.
  std::string flush();

  /// The stop string that has appeared, and ended the text. Empty until one does.
  const std::string& stop() const { return stop_; }

 private:
  bool is_hidden(int32_t token) const;
  void decode(bool at_end);
  void find_stop(size_t checked);
  std::string release(bool at_end);

  const Vocabulary* vocabulary_;
  std::vector<std::string> stops_;
  bool shows_stop_;
  bool shows_special_tokens_;
  std::vector<int32_t> shown_tokens_;
  bool drops_space_;
  std::string bytes_;  ///< the start of a character
  std::string text_;   ///< the start of a stop string
  std::string stop_;
};

}  // namespace tercel
