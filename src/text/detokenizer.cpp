#include "text/detokenizer.h"

#include <algorithm>
#include <utility>

namespace tercel {
namespace {

/// Measures the UTF-8 character at the start of `bytes`: the `length` that its lead byte announces, and how
/// many of those bytes are `present` and well formed.
struct Character {
  explicit Character(std::string_view bytes) {
    const auto lead = static_cast<unsigned char>(bytes[0]);
    if (lead < 0x80) length = 1;
    if (lead >= 0xc2 && lead <= 0xf4) length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    // The second byte's range rules out overlong forms, surrogates and anything past U+10FFFF.
    unsigned least = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    unsigned most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    for (; present < std::min(length, bytes.size()); ++present, least = 0x80, most = 0xbf) {
      const auto next = static_cast<unsigned char>(bytes[present]);
      if (next < least || next > most) break;
    }
  }

  size_t length = 0;  ///< 0 if the first byte cannot start a character
  size_t present = 1;
};

}  // namespace

Detokenizer::Detokenizer(const Vocabulary& vocabulary, const Request& request)
    : vocabulary_(&vocabulary),
      stops_(request.stop),
      shows_stop_(request.shows_stop),
      shows_special_tokens_(request.shows_special_tokens),
      shown_tokens_(request.shown_tokens),
      // SentencePiece puts a space before a text's first word. A new text begins after a special token, while
      // after any other token the space is a real one.
      drops_space_(vocabulary.marks_first_word && (request.starts_text || request.prompt.empty() ||
                                                   vocabulary.special.contains(request.prompt.back()))) {}

std::string Detokenizer::push(int32_t token, bool may_stop) {
  if (!stop_.empty() || is_hidden(token)) return {};
  std::string_view bytes = vocabulary_->spelling(token);
  if (!bytes.empty() && std::exchange(drops_space_, false) && bytes[0] == ' ') bytes.remove_prefix(1);
  bytes_ += bytes;
  const size_t checked = text_.size();
  decode(false);
  if (may_stop) find_stop(checked);
  return release(!stop_.empty());
}

std::string Detokenizer::flush() {
  if (stop_.empty()) decode(true);
  return release(true);
}

bool Detokenizer::is_hidden(int32_t token) const {
  return !shows_special_tokens_ && vocabulary_->special.contains(token) &&
         std::ranges::count(shown_tokens_, token) == 0;
}

void Detokenizer::decode(bool at_end) {
  std::string_view rest = bytes_;
  while (!rest.empty()) {
    const Character next(rest);
    if (!at_end && next.present == rest.size() && next.present < next.length) break;
    text_ += next.present == next.length ? rest.substr(0, next.length) : "\uFFFD";
    rest.remove_prefix(next.present);
  }
  bytes_.erase(0, bytes_.size() - rest.size());
}

/// Cuts the text at the first stop string that reaches beyond its first `checked` bytes.
void Detokenizer::find_stop(size_t checked) {
  size_t first = std::string::npos;
  for (const std::string& stop : stops_) {
    if (const size_t at = text_.find(stop, checked - std::min(checked, stop.size() - 1)); at < first) {
      first = at;
      stop_ = stop;
    }
  }
  if (!stop_.empty()) text_.resize(first + (shows_stop_ ? stop_.size() : 0));
}

std::string Detokenizer::release(bool at_end) {
  const auto could_become_stop = [&](std::string_view tail) {
    return std::ranges::any_of(stops_, [&](const std::string& stop) { return stop.starts_with(tail); });
  };
  size_t end = at_end ? text_.size() : 0;
  while (end < text_.size() && !could_become_stop(std::string_view(text_).substr(end))) ++end;
  std::string released = text_.substr(0, end);
  text_.erase(0, end);
  return released;
}

}  // namespace tercel
