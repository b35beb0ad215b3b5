// The input chooses a quantized format, and one layer's tensors, which are right or nearly so. What loads
// must multiply on the CPU as its expanded weights do.
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <random>

#include "checkpoint/checkpoint.h"
#include "checkpoint/quantize.h"
#include "core/arithmetic.h"
#include "fuzzer.h"
#include "support/device.h"
#include "support/files.h"

namespace tercel::testing {
namespace {

constexpr const char* kConfigs[] = {
    R"({"quantization_config": {"quant_method": "gptq", "group_size": 32}})",
    R"({"quantization_config": {"quant_method": "gptq", "sym": false, "checkpoint_format": "gptq_v2"}})",
    R"({"quantization_config": {"quant_method": "awq", "group_size": 48}})",
    R"({"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized"}})",
    R"({"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized",
        "config_groups": {"all": {"weights": {"num_bits": 4, "group_size": 64, "symmetric": false}}}}})"};

using Fill = std::function<void(std::span<std::byte>)>;

class Layer {
 public:
  explicit Layer(std::string_view input)
      : choices_(reinterpret_cast<const uint8_t*>(input.data()), input.size()) {}

  void check(const TemporaryFolder& folder) {
    const std::string_view config = choices_.PickValueInArray(kConfigs);
    std::vector<TensorToWrite> tensors = right_tensors(config);
    while (choices_.ConsumeIntegral<uint8_t>() > 200) damage(tensors[between(0, std::ssize(tensors) - 1)]);
    write_safetensors(folder.path() / "model.safetensors", tensors);

    const HostMatrix matrix =
        Checkpoint(folder.path(), Settings::parse(config, "config.json")).matrix("w", outputs_, inputs_);
    const Floats input = random_floats(inputs_, 1);
    constexpr DType kType = DType::float32;
    Device cpu({"cpu", kType}, {.threads = 1});
    Device reference({"reference", kType});
    const Floats product = cpu.product(matrix, input);
    insist(are_close(product, reference.product(dequantize(std::get<Int4Matrix>(matrix)), input),
                     tolerance_of(kType)),
           "a layer multiplies as its expansion does");
  }

 private:
  int64_t between(int64_t least, int64_t most) { return choices_.ConsumeIntegralInRange(least, most); }

  std::vector<TensorToWrite> right_tensors(std::string_view config) {
    const Fill codes = [this](auto bytes) {
      std::ranges::generate(bytes, [&] { return std::byte(random_()); });
    };
    const Fill scales = [](auto bytes) { std::ranges::fill(bytes, std::byte{0x22}); };
    const Fill order = [this, swaps = between(0, 9), stray = between(-250, 5)](auto bytes) {
      const auto groups = values_of<int32_t>(bytes);
      std::ranges::generate(groups, [&, k = 0]() mutable { return k++ / group_size_; });
      if (groups.empty()) return;
      for (int i = 0; i < swaps; ++i)
        std::swap(groups[random_() % groups.size()], groups[random_() % groups.size()]);
      if (stray > 0) groups.back() = static_cast<int32_t>(random_()) << stray;
    };
    const int64_t groups = ceil_div(inputs_, group_size_);
    const int64_t across = ceil_div(outputs_, 8);
    const int64_t down = ceil_div(inputs_, 8);
    if (config.find("compressed") != std::string_view::npos) {
      return {{"w.weight_packed", "I32", {outputs_, down}, codes},
              {"w.weight_scale", "F16", {outputs_, groups}, scales},
              {"w.weight_zero_point", "I32", {across, groups}, codes},
              {"w.weight_g_idx", "I32", {inputs_}, order}};
    }
    const bool is_awq = config.find("awq") != std::string_view::npos;
    return {{"w.qweight", "I32", is_awq ? Shape{inputs_, across} : Shape{down, outputs_}, codes},
            {"w.scales", "F16", {groups, outputs_}, scales},
            {"w.qzeros", "I32", {groups, across}, codes},
            {"w.g_idx", "I32", {inputs_}, order}};
  }

  void damage(TensorToWrite& tensor) {
    switch (between(0, 3)) {
      case 0: tensor.name += "_"; break;
      case 1: tensor.type = choices_.PickValueInArray({"F32", "BF16", "F16", "I32", "U8", "F8_E4M3"}); break;
      case 2: tensor.shape.resize(between(0, 3), 1); break;
      default:
        if (!tensor.shape.empty()) tensor.shape[between(0, std::ssize(tensor.shape) - 1)] = between(0, 40);
    }
  }

  FuzzedDataProvider choices_;
  int64_t outputs_ = between(1, 70);
  int64_t inputs_ = between(1, 520);
  int64_t group_size_ = choices_.PickValueInArray<int64_t>({32, 64, 128, 256, inputs_, between(1, 256)});
  std::minstd_rand random_{static_cast<uint32_t>(between(1, 255))};
};

}  // namespace

void fuzz(std::string_view input) {
  static const TemporaryFolder folder;
  unless_refused([&] { Layer(input).check(folder); });
}

}  // namespace tercel::testing
