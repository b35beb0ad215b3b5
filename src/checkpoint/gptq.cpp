#include "checkpoint/gptq.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/check.h"

namespace tercel {
namespace {

constexpr int kPerWord = Int4Matrix::kCodesPerWord;
constexpr uint32_t kEachNibble = 0x11111111;

/// Layers may differ from the settings, so the scales have the last word.
int64_t group_size_of(const GptqSettings& settings, const Shape& scales, int64_t inputs) {
  const int64_t usual = settings.group_size > 0 ? std::min(settings.group_size, inputs) : inputs;
  if (scales.empty() || scales[0] == 0 || scales[0] == ceil_div(inputs, usual)) return usual;
  return inputs % scales[0] == 0 ? inputs / scales[0] : usual;
}

void require_plain_order(const Tensors& tensors, const std::string& layer, const Int4Matrix& matrix) {
  if (!tensors.has(layer + ".g_idx")) return;
  const auto groups = tensors.words(layer + ".g_idx", {matrix.inputs});
  for (int64_t k = 0; k < matrix.inputs; ++k) {
    require<CheckpointError>(groups.get()[k] == k / matrix.group_size,
                             "{} is quantized in activation order (desc_act), which is not supported", layer);
  }
}

std::vector<uint8_t> read_zeros(std::span<const uint32_t> words, const GptqSettings& settings,
                                const Int4Matrix& matrix) {
  // A symmetric layer's zeros are all 8, so they tell the version even when the label is wrong.
  const auto all_are = [&](uint32_t word) {
    return std::ranges::all_of(words, [&](uint32_t w) { return w == word; });
  };
  const bool less_one = settings.symmetric && all_are(7 * kEachNibble)   ? true
                        : settings.symmetric && all_are(8 * kEachNibble) ? false
                                                                         : settings.zeros_less_one;
  const int64_t words_in_group = ceil_div(matrix.outputs, kPerWord);
  std::vector<uint8_t> zeros(matrix.scales.size());
  for (int64_t g = 0; g < matrix.groups(); ++g) {
    for (int64_t n = 0; n < matrix.outputs; ++n) {
      // The ones were subtracted from the whole word, so a zero of 0 borrowed from its neighbour.
      const uint32_t word = words[g * words_in_group + n / kPerWord] + (less_one ? kEachNibble : 0);
      zeros[g * matrix.outputs + n] = word >> (n % kPerWord * 4) & 15;
    }
  }
  return zeros;
}

}  // namespace

std::optional<GptqSettings> GptqSettings::read(const Settings& config, const std::filesystem::path& folder) {
  const Settings settings = config["quantization_config"] |
                            Settings::read_if_present(folder / "quantize_config.json") |
                            Settings::read_if_present(folder / "quant_config.json");
  if (!settings) return std::nullopt;

  const std::string method = settings["quant_method"].text(settings["zero_point"] ? "awq" : "gptq");
  require<CheckpointError>(method == "gptq", "the quantization {} is not supported: Tercel reads GPTQ int4",
                           quote(method));
  (settings["bits"] | settings["w_bit"]).integer(4, 4, 4);
  const Settings label = settings["checkpoint_format"] | settings["format"];
  const std::string format = settings["is_marlin_format"].flag(false) ? "marlin" : label.text("gptq");
  require<CheckpointError>(format == "gptq" || format == "gptq_v2",
                           "the GPTQ layout {} is not supported: Tercel reads gptq and gptq_v2",
                           quote(format));

  const int64_t group_size = (settings["group_size"] | settings["q_group_size"]).integer(-1, 1 << 24, -1);
  return GptqSettings{std::max<int64_t>(group_size, 0), settings["sym"].flag(true), format == "gptq"};
}

Int4Matrix read_gptq(const Tensors& tensors, const GptqSettings& settings, const std::string& layer,
                     int64_t outputs, int64_t inputs) {
  Int4Matrix matrix{outputs, inputs, group_size_of(settings, tensors.at(layer + ".scales").shape, inputs)};
  matrix.codes = tensors.words(layer + ".qweight", {matrix.words(), outputs});
  matrix.scales = tensors.floats(layer + ".scales", {matrix.groups(), outputs});
  require_plain_order(tensors, layer, matrix);

  const int64_t words_in_group = ceil_div(outputs, kPerWord);
  const auto zeros = tensors.words(layer + ".qzeros", {matrix.groups(), words_in_group});
  matrix.zeros = read_zeros(std::span(zeros.get(), matrix.groups() * words_in_group), settings, matrix);
  return matrix;
}

}  // namespace tercel
