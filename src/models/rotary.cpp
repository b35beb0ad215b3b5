#include "models/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tercel {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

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
void scale_yarn(RotaryFrequencies& rotary, const Settings& rope, double trained, double theta) {
  const double factor = rope["factor"].positive();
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
  rotary.positions = static_cast<int64_t>(std::min(trained * factor, 1e9));
}

}  // namespace

RotaryFrequencies RotaryFrequencies::read(const Settings& config, int32_t size) {
  const Settings given = config["rope_scaling"] | config["rope_parameters"];
  if (given["full_attention"] || given["sliding_attention"]) given.refuse("one setting for all layers");
  const Settings partial = given["partial_rotary_factor"] | config["partial_rotary_factor"];
  if (partial.number(1) != 1) partial.refuse("1");
  const double theta =
      (given["rope_theta"] | config["rope_parameters"]["rope_theta"] | config["rope_theta"]).positive(10000);

  RotaryFrequencies rotary;
  for (int32_t i = 0; i < size; i += 2)
    rotary.radians.push_back(std::pow(theta, -static_cast<double>(i) / size));

  const Settings type = given["rope_type"] | given["type"];
  const Settings trained = given["original_max_position_embeddings"] | config["max_position_embeddings"];
  const std::string kind = type.text("default");
  if (kind == "linear") {
    for (double& frequency : rotary.radians) frequency /= given["factor"].positive();
  } else if (kind == "llama3") {
    scale_llama3(rotary, given, trained.positive());
  } else if (kind == "yarn") {
    scale_yarn(rotary, given, trained.positive(), theta);
  } else if (kind != "default") {
    type.refuse("default, linear, llama3 or yarn");
  }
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
