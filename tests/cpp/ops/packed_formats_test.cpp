// Each format of checkpoint, from its file through every kernel. The words here are from the formats' own
// rules.
#include <fmt/core.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/quantize.h"
#include "checkpoint/rearrange.h"
#include "core/blocks.h"
#include "core/float16.h"
#include "support/device.h"
#include "support/files.h"

namespace tercel::testing {
namespace {

using Words = std::vector<uint32_t>;
using Layer = std::vector<TensorToWrite>;

constexpr uint32_t kOnes = 0x3c003c00;  // two in float16
constexpr uint32_t kHalves = 0x38003800;
constexpr const char* kAwq = R"("quant_method": "awq", "version": "GEMM", "group_size": 128)";

std::string compressed(const std::string& weights = "", const std::string& scheme = "") {
  return fmt::format(R"("quant_method": "compressed-tensors", "format": "pack-quantized",
      "config_groups": {{"all": {{"weights": {{"num_bits": 4 {}}} {}}}}})",
                     weights, scheme);
}

/// The pattern repeats.
TensorToWrite tensor(const std::string& name, const std::string& type, const Shape& shape, Words pattern) {
  return {"w." + name, type, shape, [pattern = std::move(pattern)](std::span<std::byte> bytes) {
            const auto from = std::as_bytes(std::span(pattern));
            for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = from[i % from.size()];
          }};
}

Int4Matrix read_layer(const Layer& tensors, const std::string& settings, int64_t outputs,
                      int64_t inputs = 128) {
  const TemporaryFolder folder;
  write_safetensors(folder.path() / "model.safetensors", tensors);
  const Settings config = Settings::parse(R"({"quantization_config": {)" + settings + "}}", "config.json");
  return std::get<Int4Matrix>(Checkpoint(folder.path(), config).matrix("w", outputs, inputs));
}

/// These have 128 inputs in one group.
Layer gptq(int64_t outputs, const Words& codes, uint32_t zeros) {
  return {tensor("qweight", "I32", {16, outputs}, codes), tensor("qzeros", "I32", {1, outputs / 8}, {zeros}),
          tensor("scales", "F16", {1, outputs}, {kOnes})};
}

Layer awq(int64_t outputs, const Words& codes, uint32_t zeros, uint32_t scales) {
  return {tensor("qweight", "I32", {128, outputs / 8}, codes),
          tensor("qzeros", "I32", {1, outputs / 8}, {zeros}),
          tensor("scales", "F16", {1, outputs}, {scales})};
}

/// [inputs, outputs]
Floats expand(const Int4Matrix& matrix) {
  const DenseMatrix dense = transpose(dequantize(matrix));
  const auto* values = reinterpret_cast<const float*>(dense.values.get());
  return {values, values + dense.outputs * dense.inputs};
}

struct RealSlice {
  RealSlice(const std::string& name, bool is_awq) {
    const std::string file = read_file(golden(name));
    const size_t start = is_awq ? 48 : 56;
    const auto header = values_in<uint32_t>(file.substr(0, start));
    const int64_t inputs = header[4];
    const int64_t outputs = header[5];
    const int64_t groups = inputs / header[3];
    const int64_t per_word = 32 / header[2];
    std::vector<std::string> sections;
    for (size_t i = is_awq ? 7 : 8, at = start; i < header.size(); at += header[i++])
      sections.push_back(file.substr(at, header[i]));

    const auto words = [&](int section) { return values_in<uint32_t>(sections[section]); };
    Layer layer{tensor("qweight", "I32",
                       is_awq ? Shape{inputs, outputs / 8} : Shape{inputs / per_word, outputs}, words(0)),
                tensor("scales", "F16", {groups, outputs}, words(1)),
                tensor("qzeros", "I32", {groups, outputs / per_word}, words(2))};
    if (!is_awq) layer.push_back(tensor("g_idx", "I32", {inputs}, words(3)));
    matrix = read_layer(layer, is_awq ? kAwq : R"("group_size": 128)", outputs, inputs);
    expected = values_in<float>(sections.back());
  }

  Int4Matrix matrix;
  Floats expected;
};

class Int4FormatTest : public OpTest {
 protected:
  Floats product(const Int4Matrix& matrix, const Floats& x) {
    const Matrix input = device.matrix(x, matrix.inputs, dtype);
    const Matrix output = device.blank(input.rows, matrix.outputs, DType::float32);
    device->linear(device.context(), {.input = input, .weight = device.pack(matrix), .output = output});
    return device.fetch(output);
  }

  Floats sums(const Layer& layer, const std::string& settings, int64_t outputs = 8) {
    return product(read_layer(layer, settings, outputs), Floats(128, 1));
  }
};

TEST_P(Int4FormatTest, RealLayersExpandExactly) {
  for (const bool is_awq : {false, true}) {
    const std::string name = fmt::format("quant/{}-int4-falcon3-1b.bin", is_awq ? "awq" : "gptq");
    TERCEL_NEEDS_GOLDEN(name);
    const auto [matrix, expected] = RealSlice(name, is_awq);
    const Words codes(matrix.codes.get(), matrix.codes.get() + matrix.words() * matrix.outputs);
    const Matrix weights = device.blank(matrix.outputs, matrix.inputs, DType::float32);
    device->dequantize(
        device.context(),
        {{device.put(codes), device.put(matrix.scales), device.put(matrix.zeros), 128}, weights});
    Floats transposed(expected.size());
    transpose(device.fetch(weights).data(), matrix.outputs, matrix.inputs, transposed.data());
    EXPECT_TRUE(are_close(transposed, expected, 0));

    Floats last_input(matrix.inputs);
    last_input.back() = 16;
    Floats last_weights(expected.end() - matrix.outputs, expected.end());
    for (float& weight : last_weights) weight *= 16;
    EXPECT_TRUE(are_close(product(matrix, last_input), last_weights, tolerance_of(dtype)));
  }
}

TEST_P(Int4FormatTest, ReadsBothVersionsOfGptqZeros) {
  EXPECT_EQ(sums(gptq(8, {0x99999999}, 0x77777777), R"("checkpoint_format": "gptq")"), Floats(8, 128));
  EXPECT_EQ(sums(gptq(8, {0x99999999}, 0x88888888), R"("checkpoint_format": "gptq_v2")"), Floats(8, 128));
  EXPECT_EQ(sums(gptq(8, {0x99999999}, 0x88888888), R"("checkpoint_format": "gptq", "sym": true)"),
            Floats(8, 128));
}

TEST_P(Int4FormatTest, AZeroOfNoughtDoesNotWrap) {
  EXPECT_EQ(sums(awq(8, {0x33333333}, 0, kHalves), kAwq), Floats(8, 192));
  EXPECT_EQ(sums(gptq(8, {0x88888888}, 0x7777776f), R"("sym": false)"), (Floats{1024, 0, 0, 0, 0, 0, 0, 0}));
}

TEST_P(Int4FormatTest, ReadsAwqInItsOwnOrder) {
  EXPECT_EQ(sums(awq(8, {0x75316420}, 0x33333333, kHalves), kAwq),
            (Floats{-192, -128, -64, 0, 64, 128, 192, 256}));
}

TEST_P(Int4FormatTest, AllFormatsOfOneLayerAgree) {
  Words by_output;
  Words by_row;
  Floats expected;
  for (uint32_t n = 0; n < 16; ++n) {
    by_output.push_back(n * 0x11111111);
    by_row.insert(by_row.end(), 16, by_output.back());
    expected.push_back(128 * (static_cast<float>(n) - 8));
  }
  EXPECT_EQ(sums(gptq(16, by_output, 0x77777777), "", 16), expected);
  EXPECT_EQ(sums(awq(16, {0x75316420, 0xfdb9eca8}, 0x88888888, kOnes), kAwq, 16), expected);
  Layer packed{tensor("weight_packed", "I32", {16, 16}, by_row),
               tensor("weight_scale", "F16", {16, 1}, {kOnes})};
  EXPECT_EQ(sums(packed, compressed(), 16), expected);
  packed.push_back(tensor("weight_zero_point", "I32", {2, 1}, {0x76543210, 0xfedcba98}));
  EXPECT_EQ(sums(packed, compressed(R"(, "symmetric": false)"), 16), Floats(16, 0));
}

TEST_P(Int4FormatTest, GathersInputsThatAreInActivationOrder) {
  // Even inputs are in the second group, whose scale is 2, and only they have a weight of 2 there.
  const Int4Matrix matrix = read_layer(
      {tensor("qweight", "I32", {8, 8}, {0x9a9a9a9a}), tensor("qzeros", "I32", {2, 1}, {0x77777777}),
       tensor("scales", "F32", {2, 8},
              [] {
                Words scales(8, 0x3f800000);
                scales.resize(16, 0x40000000);
                return scales;
              }()),
       tensor("g_idx", "I32", {64}, {1, 0})},
      R"("desc_act": true, "group_size": 32)", 8, 64);
  Floats x(size_t{2} * 64);
  x[10] = x[64 + 33] = 1;
  EXPECT_EQ(product(matrix, x), repeat_each({4, 1}, 8));
  EXPECT_EQ(expand(matrix)[size_t{10} * 8], 4);
}

INSTANTIATE_TEST_SUITE_P(On, Int4FormatTest, ::testing::ValuesIn(targets("linear")), name_of_target);

TEST(Int8ReadingTest, ARealGptqLayerExpandsExactly) {
  const std::string name = "quant/gptq-int8-falcon3-1b.bin";
  TERCEL_NEEDS_GOLDEN(name);
  const auto [matrix, expected] = RealSlice(name, false);
  EXPECT_EQ(matrix.code_type, CodeType::int8);
  EXPECT_EQ(expand(matrix), expected);
}

TEST(BlocksReadingTest, RealBlocksExpandExactly) {
  constexpr int64_t kSide = 256;
  constexpr size_t kHeaderBytes = 16;
  for (const auto& [tag, type] :
       {std::pair("q4_0", BlockType::q4_0), {"q4_k", BlockType::q4_k}, {"q8_0", BlockType::q8_0}}) {
    const std::string name = fmt::format("quant/gguf-{}-smollm2-135m.bin", tag);
    TERCEL_NEEDS_GOLDEN(name);
    const auto file = std::make_shared<std::string>(read_file(golden(name)));
    const auto* blocks = reinterpret_cast<const std::byte*>(file->data()) + kHeaderBytes;
    const DenseMatrix dense = dequantize(BlockMatrix{kSide, kSide, type, {file, blocks}});
    const auto* values = reinterpret_cast<const float*>(dense.values.get());
    std::vector<uint16_t> rounded(kSide * kSide);
    std::transform(values, values + kSide * kSide, rounded.begin(), [](float x) { return BFloat16(x).bits; });
    EXPECT_EQ(rounded, values_in<uint16_t>(file->substr(kHeaderBytes + kSide * row_bytes(type, kSide))))
        << tag;
  }
}

TEST(Int4ReadingTest, CompressedTensorsStoresCodesPlusEight) {
  const Int4Matrix matrix = read_layer({tensor("weight_packed", "I32", {1, 1}, {0xfcba9870}),
                                        tensor("weight_scale", "F32", {1, 1}, {0x3e800000})},
                                       compressed(R"(, "strategy": "channel", "group_size": null)"), 1, 8);
  EXPECT_EQ(expand(matrix), (Floats{-2, -0.25, 0, 0.25, 0.5, 0.75, 1, 1.75}));
}

TEST(Int4ReadingTest, RefusesOtherKindsByName) {
  const std::pair<std::string, std::string> cases[] = {
      {R"("quant_method": "bitsandbytes")", "bitsandbytes"},
      {R"("bits": 3)", "bits is '3'"},
      {R"("checkpoint_format": "marlin")", "marlin"},
      {R"("pack_dtype": "int16")", "int16"},
      {R"("quant_method": "awq", "version": "gemv")", "gemv"},
      {R"("quant_method": "compressed-tensors", "format": "marlin-24")", "marlin-24"},
      {R"("quant_method": "fp8", "fmt": "e5m2")", "e5m2"},
      {R"("quant_method": "modelopt", "quant_algo": "W4A8_AWQ")", "W4A8_AWQ"},
      {R"("quant_method": "awq", "bits": 8)", "bits is '8'"},
      {compressed(R"(, "type": "codebook")"), "codebook"},
      {compressed("", R"(, "input_activations": {"num_bits": 8})"), "W4A16"}};
  for (const auto& [settings, message] : cases)
    EXPECT_THAT([given = settings] { read_layer(gptq(8, {0}, 0), given, 8); },
                refuses<CheckpointError>(message));

  Layer layer = gptq(8, {0}, 0);
  layer.push_back(tensor("g_idx", "I32", {128}, {0, 7}));
  EXPECT_THAT([&] { read_layer(layer, "", 8); }, refuses<CheckpointError>("g_idx does not put"));
  layer[0].shape = {8, 8};
  EXPECT_THAT([&] { read_layer(layer, "", 8); }, refuses<CheckpointError>("2 bits"));
}

}  // namespace
}  // namespace tercel::testing
