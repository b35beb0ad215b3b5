#include "engine/vocabulary.h"

#include <array>
#include <charconv>

namespace tercel {
namespace {

constexpr int64_t kMaxTokens = 1 << 22;

/// Byte-level tokenizers write printable Latin-1 bytes as themselves, and the others as U+0100 onwards.
std::string from_byte_level(const std::string& token) {
  static const auto kBytes = [] {
    std::array<int, 0x800> bytes{};
    bytes.fill(-1);
    for (int byte = 0, stand_in = 0x100; byte < 0x100; ++byte) {
      const bool printable = (byte > ' ' && byte <= '~') || (byte > 0xa0 && byte != 0xad);
      bytes[printable ? byte : stand_in++] = byte;
    }
    return bytes;
  }();

  std::string bytes;
  for (size_t i = 0; i < token.size(); ++i) {
    const auto lead = static_cast<unsigned char>(token[i]);
    if (lead >= 0xe0) return token;
    const int byte = kBytes[lead < 0x80 ? lead : (lead & 0x1f) << 6 | (token[++i] & 0x3f)];
    if (byte < 0) return token;  // an added token, which is plain text
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

struct Spelling {
  explicit Spelling(const Settings& decoder) {
    const bool is_sequence = decoder["type"].text() == "Sequence";
    for (const Settings& stage : is_sequence ? decoder["decoders"].items() : std::vector{decoder}) {
      const std::string type = stage["type"].text();
      if (type == "ByteLevel") {
        byte_level = true;
      } else if (type == "ByteFallback") {
        byte_fallback = true;
      } else if (type == "Replace" && stage["content"].text() == " ") {
        space = stage["pattern"]["String"].text();
      } else if (type == "Metaspace") {
        space = stage["replacement"].text();
        marks_first_word =
            stage["prepend_scheme"].text("always") != "never" && stage["add_prefix_space"].flag(true);
      } else if (type == "Strip") {
        marks_first_word = stage["start"].number() > 0;
      } else if (type != "Fuse") {
        stage["type"].refuse("a byte-level or SentencePiece decoder");
      }
    }
  }

  std::string bytes_of(std::string token) const {
    if (byte_level) return from_byte_level(token);
    if (byte_fallback && token.size() == 6 && token.starts_with("<0x") && token.ends_with('>')) {
      unsigned char byte = 0;
      if (std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) return {static_cast<char>(byte)};
    }
    for (size_t at = 0; !space.empty() && (at = token.find(space, at)) != std::string::npos; ++at) {
      token.replace(at, space.size(), " ");
    }
    return token;
  }

  bool byte_level = false;
  bool byte_fallback = false;
  bool marks_first_word = false;
  std::string space;  ///< what stands for one
};

}  // namespace

Vocabulary Vocabulary::read(const Settings& tokenizer, std::string_view end_token_text) {
  const Spelling spelling(tokenizer["decoder"]);
  Vocabulary vocabulary{.marks_first_word = spelling.marks_first_word};
  const auto define = [&](size_t id, const std::string& token, bool special = false) {
    if (id >= vocabulary.pieces.size()) vocabulary.pieces.resize(id + 1);
    vocabulary.pieces[id] = special ? token : spelling.bytes_of(token);
    if (special) vocabulary.special.insert(static_cast<int32_t>(id));
    if (!token.empty() && token == end_token_text) vocabulary.end_token = static_cast<int32_t>(id);
  };

  if (const Settings tokens = tokenizer["model"]["vocab"]; tokens.is_list()) {
    for (const Settings& entry : tokens.items()) {
      if (entry.items().empty()) entry.refuse("a token and its score");
      define(vocabulary.pieces.size(), entry.items()[0].text());
    }
  } else {
    for (const auto& [token, id] : tokens.members()) define(id.integer(0, kMaxTokens), token);
  }
  for (const Settings& added : tokenizer["added_tokens"].items()) {
    define(added["id"].integer(0, kMaxTokens), added["content"].text(), added["special"].flag(false));
  }
  return vocabulary;
}

}  // namespace tercel
