// The CPU's products with an input that is rounded: to 8 bits for quantized weights, or to bfloat16 for such.
#include <algorithm>
#include <cmath>
#include <functional>

#include "checkpoint/rearrange.h"
#include "core/float16.h"
#include "support/blocks.h"
#include "support/device.h"
#include "support/int4.h"

namespace tercel::testing {
namespace {

class CpuQuantizedActivationsTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!TERCEL_WITH_CPU) GTEST_SKIP() << "this build has no CPU back end";
  }

  static Floats product(const char* name, const HostMatrix& matrix, const Floats& input, int threads = 2) {
    return Device({name, DType::float32}, {threads, true, true}).product(matrix, input);
  }

  /// To 127 steps either way, in runs of 64 in the weight's order, but for an outlier.
  static Floats rounded(Floats input, int64_t inputs, const Ints& order = {}) {
    constexpr int64_t kRun = 64;
    for (auto row = input.begin(); row != input.end(); row += inputs) {
      const auto at = [&](int64_t k) -> float& { return row[order.empty() ? k : order[k]]; };
      for (int64_t first = 0; first < inputs; first += kRun) {
        const int64_t end = std::min(first + kRun, inputs);
        Floats sizes{0};
        for (int64_t k = first; k < end; ++k) sizes.push_back(std::abs(at(k)));
        std::ranges::sort(sizes, std::greater{});
        const float limit = sizes[0] > 2 * sizes[1] ? sizes[1] : sizes[0];
        const float step = limit / 127;
        for (int64_t k = first; k < end; ++k) {
          if (std::abs(at(k)) <= limit) at(k) = std::nearbyint(at(k) * (1 / step)) * step;
        }
      }
    }
    return input;
  }

  static void check_on_rounded_inputs(const HostMatrix& matrix, int64_t inputs, const Ints& order = {}) {
    for (const int32_t rows : {1, 2, 3, 4, 5, 6, 8, 150}) {
      Floats input = random_floats(rows * inputs, 3);
      for (size_t i = 0; i < input.size(); i += 47) input[i] *= 10;
      EXPECT_TRUE(are_close(product("cpu", matrix, input),
                            product("reference", matrix, rounded(input, inputs, order)),
                            tolerance_of(DType::float32)))
          << rows << " rows of " << inputs << " in " << quantization_of(matrix);
    }
  }
};

TEST_F(CpuQuantizedActivationsTest, MatchTheReferenceOnTheRoundedInput) {
  Int4Matrix scattered = random_int4(70, 320, 128, false);
  for (int32_t k = 0; k < scattered.inputs; ++k) scattered.order.push_back(k * 7 % 320);
  using enum CodeType;
  for (const QuantizedMatrix& matrix :
       {random_int4(40, 200, 32, false), random_int4(24, 576, 64, true), random_int4(136, 896, 128, true),
        random_int4(17, 640, 256, false), random_int4(8, 75, 75, false), random_int4(3, 5, 5, false),
        scattered, random_codes(int8, 24, 200, 32, false), random_codes(int8, 70, 75, 75, true),
        random_codes(fp4, 24, 400, 16, true), random_codes(fp4, 9, 160, 32, true)})
    check_on_rounded_inputs(matrix, matrix.inputs, matrix.order);
  for (const BlockType type : block_types()) {
    const int64_t inputs = 3 * format_of(type).weights;
    check_on_rounded_inputs(random_blocks(type, 70, inputs), inputs);
  }
}

TEST_F(CpuQuantizedActivationsTest, AreRoundedToBfloat16OnlyWhereTheDeviceSaysSo) {
  const bool rounds = open_backend("cpu")->info().description.ends_with("BF16");
  for (const int64_t inputs : {1, 7, 24, 64, 75, 128, 129, 576}) {
    const DenseMatrix matrix = dense_matrix(random_floats(70 * inputs, 6, 0.1F), inputs, DType::bfloat16);
    for (const int32_t rows : {1, 2, 5, 6, 13, 150}) {
      Floats input = random_floats(rows * inputs, 7);
      const Floats output = product("cpu", matrix, input);
      for (float& value : input) value = rounds ? static_cast<float>(BFloat16(value)) : value;
      EXPECT_TRUE(are_close(output, product("reference", matrix, input), tolerance_of(DType::float32)))
          << rows << " rows of " << inputs;
    }
  }
}

TEST_F(CpuQuantizedActivationsTest, AreExactAtTheEndsOfBothRanges) {
  Int4Matrix matrix = int4_matrix(256, 128, 128, [](int64_t, int64_t n) { return n % 16; });
  for (int n = 0; n < 256; ++n) matrix.zeros[n] = n / 16;
  const Floats input = repeat_each({127, -127, 0}, 128);
  EXPECT_EQ(product("cpu", matrix, input), product("reference", matrix, input));
}

/// Blocks of all ones and of all zeros have the extreme codes, which come closest to overflowing 16-bit sums.
TEST_F(CpuQuantizedActivationsTest, DoNotOverflowOnTheExtremeCodesOfAnyBlockType) {
  for (const BlockType type : block_types()) {
    for (const std::byte fill : {std::byte{0}, std::byte{0x7f}, std::byte{0x80}, std::byte{0xff}}) {
      const BlockMatrix matrix = random_blocks(type, 1, 256, fill);
      const Floats input = repeat_each({1, -1, 1}, 256);
      EXPECT_TRUE(are_close(product("cpu", matrix, input), product("reference", matrix, input),
                            tolerance_of(DType::float32)))
          << name_of(type);
    }
  }
}

std::vector<HostMatrix> each_kind(int64_t outputs, int64_t inputs) {
  return {random_int4(outputs, inputs, 128, false), random_blocks(BlockType::q5_1, outputs, inputs),
          random_blocks(BlockType::q8_0, outputs, inputs),
          dense_matrix(random_floats(outputs * inputs, 8), inputs, DType::bfloat16)};
}

TEST_F(CpuQuantizedActivationsTest, GiveARowTheSameBitsInAnyBatchOnAnyThreads) {
  constexpr int64_t kOutputs = 100;
  constexpr int64_t kInputs = 448;
  const Floats input = random_floats(151 * kInputs, 4);
  for (const HostMatrix& matrix : each_kind(kOutputs, kInputs)) {
    const Floats together = product("cpu", matrix, input, 3);
    for (const int64_t row : {0, 77, 150}) {
      const Floats alone(input.begin() + row * kInputs, input.begin() + (row + 1) * kInputs);
      EXPECT_THAT(product("cpu", matrix, alone, 1),
                  ::testing::ElementsAreArray(&together[row * kOutputs], kOutputs));
    }
  }
}

TEST_F(CpuQuantizedActivationsTest, DoNotHideNanOrInfinity) {
  for (const HostMatrix& matrix : each_kind(16, 128)) {
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      Floats input = random_floats(256, 5);
      input[70] = bad;
      const Floats output = product("cpu", matrix, input);
      for (size_t i = 0; i < output.size(); ++i) EXPECT_EQ(std::isfinite(output[i]), i >= 16) << bad;
    }
  }
}

}  // namespace
}  // namespace tercel::testing
