#pragma once

#include <string>
#include <vector>

#include "tercel/request.h"
#include "text/vocabulary.h"

namespace tercel {

/// Incremental detokenization for one request. It holds back an incomplete UTF-8 character, and text that may
/// be the start of a stop string. Bytes that are not valid UTF-8 become U+FFFD.
class Detokenizer {
 public:
  Detokenizer(const Vocabulary& vocabulary, const Request& request);

  /// Returns the text that no later token can change. If `may_stop` is false, as it is before `min_tokens`, a
  /// stop string that ends in this token is ignored.
  std::string push(int32_t token, bool may_stop = true);
  /// Ends the output, and returns the text that was held back.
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
  std::string bytes_;  ///< an incomplete UTF-8 character
  std::string text_;   ///< decoded text that may be the start of a stop string
  std::string stop_;
};

}  // namespace tercel
