#include "text/vocabulary.h"

#include <array>
#include <charconv>
#include <map>
#include <unordered_map>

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
  std::string space;  ///< the character that tokens have in place of a space
};

/// The config files give a token either as a string, or as an object with its `content` and its flags.
std::string spelling_of(const Settings& token) {
  return token.is_text() ? token.text() : token["content"].text("");
}

/// The tokens that tokenizer_config.json or added_tokens.json lists with ids, in the order of those ids.
std::vector<Vocabulary::AddedToken> read_numbered_tokens(const ModelFiles& files, const Settings& config) {
  std::map<int64_t, Vocabulary::AddedToken> declared;
  for (const auto& [key, token] : config["added_tokens_decoder"].members()) {
    int64_t id = 0;
    if (std::from_chars(key.data(), key.data() + key.size(), id).ec != std::errc()) {
      config["added_tokens_decoder"].refuse("tokens by their ids");
    }
    declared[id] = {.text = spelling_of(token), .special = token.is_text() || token["special"].flag(false)};
  }
  if (!config.has("added_tokens_decoder")) {
    for (const auto& [text, id] : files.read_if_present("added_tokens.json").members()) {
      declared[id.integer(0, kMaxTokens)] = {.text = text, .only_if_new = true};
    }
  }

  std::vector<Vocabulary::AddedToken> numbered;
  numbered.reserve(declared.size());
  for (const auto& [id, token] : declared) numbered.push_back(token);
  return numbered;
}

/// All the tokens that the files beside tokenizer.json add, in the order in which transformers adds them.
std::vector<Vocabulary::AddedToken> read_added_tokens(const ModelFiles& files) {
  const Settings config = files.read_if_present("tokenizer_config.json");
  // transformers reads the two older files only if the config has no list.
  const bool has_list = config.has("added_tokens_decoder");
  const Settings older = has_list ? Settings() : files.read_if_present("special_tokens_map.json");

  std::vector<Vocabulary::AddedToken> added = read_numbered_tokens(files, config);
  for (const char* role :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    added.push_back({.text = spelling_of(older[role] | config[role]), .special = true});
  }
  for (const Settings& file : {config, older}) {
    for (const auto& [key, token] : file.members()) {
      if (key.ends_with("_token") && token.is_text()) {
        added.push_back({.text = token.text(), .special = true, .only_if_new = true});
      }
    }
    if (const Settings named = file["extra_special_tokens"]; !named.is_list()) {
      for (const auto& [name, token] : named.members()) {
        added.push_back({.text = spelling_of(token), .special = true});
      }
    }
    for (const Settings& list : {file["extra_special_tokens"], file["additional_special_tokens"]}) {
      if (!list.is_list()) continue;
      for (const Settings& token : list.items()) {
        // A token of added_tokens_decoder has its own flag, and one of added_tokens.json has none.
        added.push_back({.text = spelling_of(token), .special = true, .only_if_new = has_list});
      }
    }
  }
  std::erase_if(added, [](const Vocabulary::AddedToken& token) { return token.text.empty(); });
  return added;
}

}  // namespace

Vocabulary Vocabulary::load(const ModelFiles& files, std::string_view end_token_text) {
  const Settings tokenizer = files.read_if_present("tokenizer.json");
  return tokenizer ? read(tokenizer, end_token_text, read_added_tokens(files)) : Vocabulary{};
}

Vocabulary Vocabulary::read(const Settings& tokenizer, std::string_view end_token_text,
                            std::span<const AddedToken> added) {
  struct Place {
    std::optional<size_t> id;
    bool was_added = false;
  };
  std::unordered_map<std::string_view, Place> places;  // only of `added`: a map of every token would be slow
  for (const AddedToken& token : added) places.try_emplace(token.text);

  const Spelling spelling(tokenizer["decoder"]);
  Vocabulary vocabulary{.marks_first_word = spelling.marks_first_word};
  const auto define = [&](size_t id, const std::string& token, bool is_added = false, bool special = false) {
    if (id >= vocabulary.pieces.size()) vocabulary.pieces.resize(id + 1);
    vocabulary.pieces[id] = special ? token : spelling.bytes_of(token);
    if (special) {
      vocabulary.special.insert(static_cast<int32_t>(id));
    } else if (is_added) {
      vocabulary.special.erase(static_cast<int32_t>(id));
    }
    if (!token.empty() && token == end_token_text) vocabulary.end_token = static_cast<int32_t>(id);
    if (const auto place = places.find(token); place != places.end()) place->second = {id, is_added};
  };

  if (const Settings tokens = tokenizer["model"]["vocab"]; tokens.is_list()) {
    for (const Settings& entry : tokens.items()) {
      if (entry.items().empty()) entry.refuse("a token and its score");
      define(vocabulary.pieces.size(), entry.items()[0].text());
    }
  } else {
    for (const auto& [token, id] : tokens.members()) define(id.integer(0, kMaxTokens), token);
  }
  for (const Settings& token : tokenizer["added_tokens"].items()) {
    define(token["id"].integer(0, kMaxTokens), token["content"].text(), true, token["special"].flag(false));
  }
  for (const AddedToken& token : added) {
    const Place place = places.at(token.text);
    if (token.only_if_new && place.was_added) continue;
    define(place.id.value_or(vocabulary.pieces.size()), token.text, true, token.special);
  }
  return vocabulary;
}

}  // namespace tercel
