#include "engine/detokenizer.h"

#include <algorithm>
#include <utility>

namespace tercel {
namespace {

/// How long the character at the start of `bytes` should be, and how much of that is there and well formed.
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

  size_t length = 0;  ///< 0 if no character starts so
  size_t present = 1;
};

}  // namespace

Detokenizer::Detokenizer(const Vocabulary& vocabulary, std::span<const int32_t> prompt,
                         std::vector<std::string> stops)
    : vocabulary_(&vocabulary),
      stops_(std::move(stops)),
      // After a special token a new text begins. After any other, the space is a real one.
      drops_space_(vocabulary.marks_first_word && (prompt.empty() || piece(prompt.back()).empty())) {}

std::string_view Detokenizer::piece(int32_t token) const {
  return token < std::ssize(vocabulary_->pieces) ? vocabulary_->pieces[token] : std::string_view();
}

std::string Detokenizer::push(int32_t token) {
  std::string_view bytes = piece(token);
  if (!bytes.empty() && std::exchange(drops_space_, false) && bytes[0] == ' ') bytes.remove_prefix(1);
  bytes_ += bytes;
  decode(false);
  return release(false);
}

std::string Detokenizer::flush() {
  decode(true);
  return release(true);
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

std::string Detokenizer::release(bool at_end) {
  if (stopped_) return {};
  size_t end = std::string::npos;
  for (const std::string& stop : stops_) end = std::min(end, text_.find(stop));
  stopped_ = end != std::string::npos;
  if (!stopped_) {
    const auto could_become_stop = [&](std::string_view tail) {
      return std::ranges::any_of(stops_, [&](const std::string& stop) { return stop.starts_with(tail); });
    };
    for (end = 0; end < text_.size() && (at_end || !could_become_stop(std::string_view(text_).substr(end)));)
      ++end;
  }
  std::string released = text_.substr(0, end);
  text_.erase(0, end);
  return released;
}

}  // namespace tercel
