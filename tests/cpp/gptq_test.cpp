#include "checkpoint/checkpoint.h"
#include "checkpoint/quantize.h"
#include "support/device.h"
#include "support/files.h"

namespace tercel::testing {
namespace {

TensorToWrite tensor(const std::string& name, const std::string& type, const Shape& shape,
                     std::string pattern) {
  return {name, type, shape, [pattern = std::move(pattern)](std::span<std::byte> bytes) {
            for (size_t i = 0; i < bytes.size(); ++i)
              bytes[i] = static_cast<std::byte>(pattern[i % pattern.size()]);
          }};
}

HostMatrix read_layer(const std::vector<TensorToWrite>& tensors, const std::string& settings, int64_t outputs,
                      int64_t inputs) {
  const TemporaryFolder folder;
  write_safetensors(folder.path() / "model.safetensors", tensors);
  const Settings config = Settings::parse(R"({"quantization_config": {)" + settings + "}}", "config.json");
  return Checkpoint(folder.path(), config).matrix("w", outputs, inputs);
}

/// [inputs, outputs], as the product with an identity matrix.
Floats expand(const HostMatrix& matrix, const std::string& device_name = "reference") {
  Device device({device_name, DType::float32});
  const Weight* weight = device.pack(matrix);
  const int64_t inputs = weight->inputs();
  Floats identity(inputs * inputs);
  for (int64_t k = 0; k < inputs; ++k) identity[k * (inputs + 1)] = 1;
  const Matrix output = device.blank(inputs, weight->outputs(), DType::float32);
  device->linear(
      device.context(),
      {.input = device.matrix(identity, inputs, DType::float32), .weight = weight, .output = output});
  return device.fetch(output);
}

/// The first input's weights in a layer of eight outputs, whose scales are 1.
Floats first_weights(const std::string& settings, const std::string& codes, uint32_t zeros) {
  Floats weights =
      expand(read_layer({tensor("w.qweight", "I32", {16, 8}, codes),
                         tensor("w.qzeros", "I32", {1, 1}, {reinterpret_cast<const char*>(&zeros), 4}),
                         tensor("w.scales", "F16", {1, 8}, {'\x00', '\x3c'})},
                        settings, 8, 128));
  weights.resize(8);
  return weights;
}

TEST(GptqTest, ARealLayerExpandsExactly) {
  TERCEL_NEEDS_GOLDEN("quant/gptq-int4-falcon3-1b.bin");
  const std::string file = read_file(golden("quant/gptq-int4-falcon3-1b.bin"));
  const auto header = values_in<uint32_t>(file.substr(0, 56));
  const int64_t group_size = header[3];
  const int64_t inputs = header[4];
  const int64_t outputs = header[5];
  std::vector<std::string> sections;
  for (size_t i = 8, at = 56; i < header.size(); at += header[i++])
    sections.push_back(file.substr(at, header[i]));

  const int64_t groups = inputs / group_size;
  const HostMatrix matrix = read_layer({tensor("w.qweight", "I32", {inputs / 8, outputs}, sections[0]),
                                        tensor("w.scales", "F16", {groups, outputs}, sections[1]),
                                        tensor("w.qzeros", "I32", {groups, outputs / 8}, sections[2]),
                                        tensor("w.g_idx", "I32", {inputs}, sections[3])},
                                       R"("group_size": )" + std::to_string(group_size), outputs, inputs);
  EXPECT_TRUE(are_close(expand(matrix), values_in<float>(sections[5]), 0));
  if (TERCEL_WITH_CPU) {
    EXPECT_TRUE(are_close(expand(matrix, "cpu"), values_in<float>(sections[5]), 0));
  }
}

TEST(GptqTest, ReadsBothVersionsOfTheZeros) {
  EXPECT_EQ(first_weights(R"("checkpoint_format": "gptq")", "\x99", 0x77777777), Floats(8, 1));
  EXPECT_EQ(first_weights(R"("checkpoint_format": "gptq_v2")", "\x99", 0x88888888), Floats(8, 1));
  EXPECT_EQ(first_weights(R"("checkpoint_format": "gptq", "sym": true)", "\x99", 0x88888888), Floats(8, 1));
}

TEST(GptqTest, AZeroOfNoughtDoesNotWrap) {
  EXPECT_EQ(first_weights(R"("sym": false)", "\x88", 0x7777776f), (Floats{8, 0, 0, 0, 0, 0, 0, 0}));
}

TEST(GptqTest, RefusesOtherKindsByName) {
  EXPECT_THAT([] { first_weights(R"("quant_method": "bitsandbytes")", "a", 0); },
              refuses<CheckpointError>("bitsandbytes"));
  EXPECT_THAT([] { first_weights(R"("bits": 3)", "a", 0); }, refuses<CheckpointError>("bits is '3'"));
  EXPECT_THAT([] { first_weights(R"("checkpoint_format": "marlin")", "a", 0); },
              refuses<CheckpointError>("marlin"));
}

TEST(QuantizeTest, EachWeightIsWithinHalfAStep) {
  constexpr int64_t kOutputs = 9;
  constexpr int64_t kInputs = 150;
  Floats weights = random_floats(kOutputs * kInputs, 1);
  std::fill_n(weights.begin(), 64, 0);
  const Int4Matrix matrix = quantize(dense_matrix(weights, kInputs, DType::float32), 64);
  const Floats expanded = expand(matrix);
  for (int64_t n = 0; n < kOutputs; ++n) {
    for (int64_t k = 0; k < kInputs; ++k) {
      ASSERT_NEAR(expanded[k * kOutputs + n], weights[n * kInputs + k],
                  0.51 * matrix.scales[k / 64 * kOutputs + n]);
    }
  }
  EXPECT_LT(std::ranges::max(matrix.scales), 0.5);
}

}  // namespace
}  // namespace tercel::testing
