#include "engine/generation_config.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/check.h"
#include "tercel/request.h"

namespace tercel {
namespace {

constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();

// What transformers takes for a key that is absent.
constexpr int64_t kUsualTopK = 50;
constexpr int64_t kUsualMaxLength = 20;

constexpr const char* kWayForward =
    "Tercel does not apply this setting. To use only this model's end tokens, "
    "pass generation_config=False, or --no-generation-config";

/// A key that Tercel does not obey, and the value with which it does nothing.
struct Neutral {
  std::string_view key, value;
};

constexpr Neutral kUnsupported[] = {{"constraints", "null"},
                                    {"dola_layers", "null"},
                                    {"encoder_no_repeat_ngram_size", "0"},
                                    {"encoder_repetition_penalty", "1"},
                                    {"exponential_decay_length_penalty", "null"},
                                    {"force_words_ids", "null"},
                                    {"forced_bos_token_id", "null"},
                                    {"forced_eos_token_id", "null"},
                                    {"general.sampling.mirostat", "0"},
                                    {"general.sampling.penalty_last_n", "-1"},
                                    {"general.sampling.xtc_probability", "0"},
                                    {"guidance_scale", "1"},
                                    {"max_time", "null"},
                                    {"no_repeat_ngram_size", "0"},
                                    {"num_beams", "1"},
                                    {"token_healing", "false"},
                                    {"watermarking_config", "null"}};
constexpr Neutral kUnsupportedInSampling[] = {
    {"epsilon_cutoff", "0"}, {"eta_cutoff", "0"}, {"top_h", "null"}, {"typical_p", "1"}};

/// The other keys that transformers reads only tune beam search, its cache, speculation or what it returns.
void refuse_unsupported(const Settings& file) {
  for (const auto& [key, value] : kUnsupported) file[key].expect(value, kWayForward);
  if (file["do_sample"].flag(false)) {
    for (const auto& [key, value] : kUnsupportedInSampling) file[key].expect(value, kWayForward);
  } else if (file["top_k"].integer(-1, kLargest, kUsualTopK) > 1) {
    file["penalty_alpha"].expect("0", kWayForward);  // together they ask for contrastive search
  }
}

std::vector<Settings> one_or_many(const Settings& value) {
  return value.is_list() || !value ? value.items() : std::vector{value};
}

int32_t read_count(const Settings& value, std::optional<int64_t> fallback = {}) {
  return static_cast<int32_t>(value.integer(0, kLargest, fallback));
}

Sampling read_sampling(const Settings& file) {
  const auto number = [&](std::string_view key, double fallback) {
    return static_cast<float>(file[key].number(fallback));
  };
  const bool samples = file["do_sample"].flag(false);
  const int64_t top_k = file["top_k"].integer(-1, kLargest, samples ? kUsualTopK : 0);
  return {.repetition_penalty = number("repetition_penalty", 1),
          .temperature = samples ? number("temperature", 1) : 0,
          .top_k = std::max(0, static_cast<int32_t>(top_k)),
          .top_p = number("top_p", 1),
          .min_p = number("min_p", 0)};
}

void read_lengths(const Settings& file, GenerationConfig& generation) {
  if (const Settings most = file["max_new_tokens"])
    generation.max_new_tokens = static_cast<int32_t>(most.integer(1, kLargest));
  // Old versions of transformers wrote their own default into the file, and it says nothing of the model.
  if (const int32_t most = read_count(file["max_length"], kUsualMaxLength); most != kUsualMaxLength)
    generation.max_length = most;
  generation.min_new_tokens = read_count(file["min_new_tokens"], 0);
  if (!file["min_new_tokens"]) generation.min_length = read_count(file["min_length"], 0);
}

/// A rule for several tokens in a row would need each token on the host, which runs a step ahead of them.
int32_t only_token(const Settings& sequence) {
  const std::vector<Settings> tokens = sequence.items();
  if (tokens.size() != 1) sequence.refuse(fmt::format("a single token: {}", kWayForward));
  return read_count(tokens[0]);
}

void read_token_rules(const Settings& file, GenerationConfig& generation) {
  for (const Settings& entry : file["sequence_bias"].items()) {
    const std::vector<Settings> parts = entry.items();
    if (parts.size() != 2) entry.refuse("a list of tokens and their bias");
    generation.biases[only_token(parts[0])] = static_cast<float>(std::clamp(parts[1].number(), -1e30, 1e30));
  }
  for (const Settings& word : file["bad_words_ids"].items()) {
    const int32_t token = only_token(word);
    if (std::ranges::count(generation.end_tokens, token) == 0) generation.biases[token] = -INFINITY;
  }
  for (const Settings& token : file["suppress_tokens"].items())
    generation.biases[read_count(token)] = -INFINITY;
  for (const Settings& token : file["begin_suppress_tokens"].items())
    generation.banned_at_start.push_back(read_count(token));
}

void read_stop_strings(const Settings& strings, GenerationConfig& generation) {
  for (const Settings& stop : one_or_many(strings)) {
    if (stop.is_empty() || stop.text().size() > Request::kMaxStopBytes)
      stop.refuse(fmt::format("1 to {} bytes", Request::kMaxStopBytes));
    generation.stop.push_back(stop.text());
  }
  if (generation.stop.size() > Request::kMaxStops)
    strings.refuse(fmt::format("{} at most", Request::kMaxStops));
}

void add_end_token(GenerationConfig& generation, int32_t token) {
  if (token >= 0 && std::ranges::count(generation.end_tokens, token) == 0)
    generation.end_tokens.push_back(token);
}

}  // namespace

GenerationConfig GenerationConfig::read_ends(const ModelFiles& files, const Settings& config) {
  const Settings file = files.read_if_present("generation_config.json");
  GenerationConfig generation{.sampling = {.temperature = 0}};
  for (const Settings& ids :
       {file["eos_token_id"], config["eos_token_id"] | config["text_config"]["eos_token_id"]}) {
    for (const Settings& id : one_or_many(ids))
      add_end_token(generation, static_cast<int32_t>(id.integer(-1, kLargest, -1)));
  }
  const Settings token = files.read_if_present("tokenizer_config.json")["eos_token"];
  generation.end_token_text = token.is_text() ? token.text() : token["content"].text("");
  return generation;
}

GenerationConfig GenerationConfig::read(const ModelFiles& files, const Settings& config) {
  const Settings file = files.read_if_present("generation_config.json") | config;
  refuse_unsupported(file);
  GenerationConfig generation = read_ends(files, config);
  generation.sampling = read_sampling(file);
  read_lengths(file, generation);
  read_token_rules(file, generation);
  read_stop_strings(file["stop_strings"], generation);
  return generation;
}

void GenerationConfig::settle(const Vocabulary& vocabulary, int32_t tokens) {
  require<CheckpointError>(stop.empty() || !vocabulary.pieces.empty(),
                           "the model has stop_strings and no tokenizer.json: {}", kWayForward);
  if (vocabulary.end_token) add_end_token(*this, *vocabulary.end_token);
  // A special token is left out of the text, so no stop string would ever match it.
  for (const int32_t token : vocabulary.special) {
    if (std::ranges::count(stop, vocabulary.spelling(token)) > 0) add_end_token(*this, token);
  }
  biases.erase(biases.lower_bound(tokens), biases.end());
  std::erase_if(banned_at_start, [&](int32_t token) { return token >= tokens; });
}

std::optional<int32_t> GenerationConfig::most_tokens(int32_t prompt_length) const {
  if (max_new_tokens) return max_new_tokens;
  if (max_length && *max_length > prompt_length) return *max_length - prompt_length;
  return std::nullopt;
}

}  // namespace tercel
