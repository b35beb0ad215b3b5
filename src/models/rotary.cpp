#include "models/rotary.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tercel {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

/// Keys that real configs have among their rotary settings, and that transformers ignores in a model of text.
constexpr std::string_view kIgnoredRopeKeys[] = {"attn_factor",     "finetuned",         "high_freq_factor",
                                                 "low_freq_factor", "mrope_interleaved", "mrope_section"};

/// Slows a frequency by `factor`, to the extent of `share`.
double slowed(double frequency, double factor, double share) {
  share = std::clamp(share, 0.0, 1.0);
  return frequency * (1 - share + share / factor);
}

/// Slows the pairs that made few turns within the length that the model was trained on.
void scale_llama3(RotaryFrequencies& rotary, const Settings& rope, double trained) {
  const double factor = rope["factor"].positive();
  const double low = rope["low_freq_factor"].positive();
  const double high = rope["high_freq_factor"].positive();
  if (high <= low) rope["high_freq_factor"].refuse("more than low_freq_factor");
  for (double& frequency : rotary.radians) {
    frequency = slowed(frequency, factor, (high - trained * frequency / kTurn) / (high - low));
  }
}

/// Likewise, but ramped over the pairs' indices, and with sharper attention to make up for it.
void scale_yarn(RotaryFrequencies& rotary, const Settings& rope, double trained, double factor,
                double theta) {
  const auto pair_that_makes = [&](double turns) {
    return rotary.size() * std::log(trained / (kTurn * turns)) / (2 * std::log(theta));
  };
  double low = pair_that_makes(rope["beta_fast"].positive(32));
  double high = pair_that_makes(rope["beta_slow"].positive(1));
  if (rope["truncate"].flag(true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, rotary.size() - 1.0);
  for (size_t i = 0; i < rotary.radians.size(); ++i) {
    rotary.radians[i] =
        slowed(rotary.radians[i], factor, (static_cast<double>(i) - low) / std::max(high - low, 1e-3));
  }

  const auto sharpening = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(factor, 1.0)); };
  const double above = rope["mscale"].number(0);
  const double below = rope["mscale_all_dim"].number(0);
  rotary.magnitude = rope["attention_factor"].positive(
      above != 0 && below != 0 ? sharpening(above) / sharpening(below) : sharpening(1));
}

}  // namespace

RotaryFrequencies RotaryFrequencies::read(const Settings& config, int32_t size, int32_t positions) {
  const Settings given = config[config["rope_scaling"].is_empty() ? "rope_parameters" : "rope_scaling"];
  if (given.has("full_attention") || given.has("sliding_attention"))
    given.refuse("one setting for all layers");
  (given["partial_rotary_factor"] | config["partial_rotary_factor"]).expect("1");
  const double theta = (given["rope_theta"] | config["rope_theta"]).positive(10000);
  // A `rope_scaling` replaces all of `rope_parameters`, so transformers would silently lose the model's
  // theta.
  if (const double own = config["rope_parameters"]["rope_theta"].positive(theta);
      own != theta && !given["rope_theta"])
    given["rope_theta"].refuse(fmt::format("{}, as in the rope_parameters that it replaces", own));

  RotaryFrequencies rotary;
  for (int32_t i = 0; i < size; i += 2)
    rotary.radians.push_back(std::pow(theta, -static_cast<double>(i) / size));

  const Settings type = given["rope_type"] | given["type"];
  const std::string kind = type.text("default");
  const double trained =
      (config["original_max_position_embeddings"] | given["original_max_position_embeddings"])
          .positive(positions);
  double stretch = 0;  // of the trained length, where `positions` may not include it
  if (kind == "linear") {
    stretch = given["factor"].positive();
    for (double& frequency : rotary.radians) frequency /= stretch;
  } else if (kind == "llama3") {
    scale_llama3(rotary, given, trained);
  } else if (kind == "yarn") {
    stretch = given["factor"].positive(positions / trained);
    scale_yarn(rotary, given, trained, stretch, theta);
  } else if (kind == "default") {
    given["factor"].expect("1", "the rope_type is default");
  } else {
    type.refuse("default, linear, llama3 or yarn");
  }
  given.refuse_unread(kIgnoredRopeKeys);
  rotary.positions = static_cast<int64_t>(std::min(trained * stretch, 1e9));
  return rotary;
}

std::vector<float> RotaryFrequencies::table(int64_t length) const {
  std::vector<float> table(length * size());
  for (int64_t position = 0; position < length; ++position) {
    float* row = table.data() + position * size();
    for (size_t i = 0; i < radians.size(); ++i) {
      const double angle = static_cast<double>(position) * radians[i];
      row[i] = static_cast<float>(magnitude * std::cos(angle));
      row[radians.size() + i] = static_cast<float>(magnitude * std::sin(angle));
    }
  }
  return table;
}

}  // namespace tercel
