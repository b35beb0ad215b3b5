#include "engine/generation_config.h"

#include <algorithm>
#include <limits>

namespace tercel {

GenerationConfig GenerationConfig::read(const std::filesystem::path& folder, const Settings& config) {
  constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
  const Settings file = Settings::read_if_present(folder / "generation_config.json");
  const auto number = [&](std::string_view key, double fallback) {
    return static_cast<float>(file[key].number(fallback));
  };

  GenerationConfig generation;
  generation.sampling = {.repetition_penalty = number("repetition_penalty", 1),
                         .temperature = file["do_sample"].flag(false) ? number("temperature", 1) : 0,
                         .top_k = std::max(0, static_cast<int32_t>(file["top_k"].integer(-1, kLargest, 0))),
                         .top_p = number("top_p", 1),
                         .min_p = number("min_p", 0)};

  for (const Settings& ids : {file["eos_token_id"], config["eos_token_id"]}) {
    for (const Settings& id : ids.is_list() ? ids.items() : std::vector{ids}) {
      const auto token = static_cast<int32_t>(id.integer(-1, kLargest, -1));
      if (token >= 0 && std::ranges::count(generation.end_tokens, token) == 0)
        generation.end_tokens.push_back(token);
    }
  }
  const Settings token = Settings::read_if_present(folder / "tokenizer_config.json")["eos_token"];
  generation.end_token_text = token.is_text() ? token.text() : token["content"].text("");
  return generation;
}

}  // namespace tercel
