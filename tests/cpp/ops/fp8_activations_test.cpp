// GEMMs whose inputs are rounded to FP8, against the reference's product of inputs that are rounded here.
#include <algorithm>

#include "core/float16.h"
#include "support/device.h"
#include "support/int4.h"

namespace tercel::testing {
namespace {

using Scale = InputRounding::Scale;

Floats rounded_to_fp8(Floats values, int64_t width, const InputRounding& rounding) {
  const int64_t run = rounding.scale == Scale::group ? InputRounding::kGroup : width;
  for (int64_t row = 0; row < std::ssize(values); row += width) {
    for (int64_t first = 0; first < width; first += run) {
      const std::span some(&values[row + first], std::min(run, width - first));
      float largest = 0x1p-60F;
      for (const float value : some) largest = std::max(largest, std::abs(value));
      const float scale = rounding.scale == Scale::fixed ? rounding.fixed : largest * (1 / Float8::kLargest);
      for (float& value : some) value = static_cast<float>(Float8(value * (1 / scale))) * scale;
    }
  }
  return values;
}

std::vector<QuantizedMatrix> roundable_matrices(int64_t outputs, int64_t inputs) {
  const auto with = [&](CodeType type, int64_t group_size, bool symmetric, InputRounding rounding) {
    QuantizedMatrix matrix = random_codes(type, outputs, inputs, group_size, symmetric);
    matrix.rounding = rounding;
    return matrix;
  };
  return {with(CodeType::fp8, inputs, true, {Scale::token}),
          with(CodeType::fp8, inputs, true, {Scale::fixed, 0.005F}),  // which clips the largest inputs
          with(CodeType::fp8, 128, true, {Scale::group}),
          with(CodeType::fp8, 128, true, {Scale::token}),
          with(CodeType::int4, 128, true, {Scale::token}),
          with(CodeType::int4, 256, false, {Scale::token})};
}

class Fp8ActivationsTest : public OpTest {
 protected:
  static constexpr double kTolerance = 0x1p-8;  // the tensor cores keep about 14 bits of each sum

  void SetUp() override {
    if (!device->info().has_fp8) GTEST_SKIP() << "the device has no FP8 tensor cores";
  }

  static Floats run(Device& on, const QuantizedMatrix& matrix, Linear op) {
    op.weight = on.pack(matrix);
    op.bias = on.put(random_floats(matrix.outputs, 5));
    op.output = on.matrix(Floats(op.input.rows * matrix.outputs / (op.gated ? 2 : 1), 1),
                          matrix.outputs / (op.gated ? 2 : 1), op.output.dtype);
    on->linear(on.context(), op);
    return on.fetch(op.output);
  }

  Floats expected(const QuantizedMatrix& matrix, const Floats& input, Linear op = {}) {
    op.input = reference.matrix(rounded_to_fp8(input, matrix.inputs, matrix.rounding), matrix.inputs,
                                DType::float32);
    return run(reference, matrix, op);
  }

  Device reference{{"reference", DType::float32}};
};

TEST_P(Fp8ActivationsTest, MatchesTheReferenceInEveryTile) {
  for (const auto [rows, outputs, inputs] :
       {std::array{1, 16, 64}, {70, 200, 320}, {130, 72, 576}, {1100, 3000, 136}}) {
    const Matrix x = device.matrix(random_floats(int64_t{rows} * inputs, 1), inputs, dtype);
    for (const QuantizedMatrix& matrix : roundable_matrices(outputs, inputs)) {
      EXPECT_TRUE(are_close(run(device, matrix, {.input = x, .phase = Phase::prefill}),
                            expected(matrix, device.fetch(x)), kTolerance))
          << rows << " rows of " << name_of(matrix.code_type) << " in groups of " << matrix.group_size;
    }
  }
}

TEST_P(Fp8ActivationsTest, NormsBeforeAndGatesOrAccumulatesAfter) {
  constexpr int64_t kInputs = 384;
  const Matrix x = device.matrix(random_floats(150 * kInputs, 1, 30), kInputs, DType::float32);
  const Norm norm{Norm::Kind::rms, device.put(random_floats(kInputs, 2, 0.2F, 1))};
  const Matrix normed = device.blank(x.rows, kInputs, dtype);
  device->normalize(device.context(), {.input = x, .norm = norm, .output = normed});
  for (const QuantizedMatrix& matrix : roundable_matrices(192, kInputs)) {
    for (Linear op : {Linear{.activation = Activation::silu, .gated = true, .output = {.dtype = dtype}},
                      Linear{.accumulate = true}}) {
      const Floats wanted = expected(matrix, device.fetch(normed), op);
      op.input = x;
      op.norm = norm;
      op.phase = Phase::prefill;
      EXPECT_TRUE(are_close(run(device, matrix, op), wanted, 4 * kTolerance));
    }
  }
}

TEST_P(Fp8ActivationsTest, ARowHasTheSameBitsInAnyBatchAndDecodeRowsAreNotRounded) {
  constexpr int64_t kInputs = 512;
  constexpr int64_t kOutputs = 4096;
  const Floats input = random_floats(1100 * kInputs, 1);
  const auto rows = [&](int64_t first, int64_t count) {
    return device.matrix({&input[first * kInputs], &input[(first + count) * kInputs]}, kInputs, dtype);
  };
  for (QuantizedMatrix& matrix : roundable_matrices(kOutputs, kInputs)) {
    const Floats all =
        run(device, matrix,
            {.input = device.matrix(input, kInputs, dtype), .phase = Phase::prefill, .decode_rows = 3});
    const auto part = [&](int64_t first, int64_t count) {
      return Floats(&all[first * kOutputs], &all[(first + count) * kOutputs]);
    };
    for (const int64_t count : {1, 100, 300})
      EXPECT_EQ(run(device, matrix, {.input = rows(77, count), .phase = Phase::prefill}), part(77, count));
    matrix.rounding = {};
    EXPECT_EQ(run(device, matrix, {.input = rows(0, 3), .phase = Phase::decode}), part(0, 3));
  }
}

TEST_P(Fp8ActivationsTest, ZerosStayZerosAndNaNStaysInItsRow) {
  Floats input(2 * 256);
  input[300] = NAN;
  for (const QuantizedMatrix& matrix : roundable_matrices(16, 256)) {
    const Floats y =
        run(device, matrix, {.input = device.matrix(input, 256, dtype), .phase = Phase::prefill});
    EXPECT_TRUE(are_close({y.begin(), y.begin() + 16}, random_floats(16, 5), 1e-6));
    EXPECT_THAT(std::span(y).last(16), ::testing::Each(::testing::IsNan()));
  }
}

INSTANTIATE_TEST_SUITE_P(On, Fp8ActivationsTest, ::testing::ValuesIn(targets()), name_of_target);

TEST(InputRoundingTest, IsRefusedForWeightsThatCannotTakeIt) {
  Device device({"reference", DType::float32});
  QuantizedMatrix matrix = random_int4(16, 256, 64, true);
  matrix.rounding = {Scale::token};
  EXPECT_THAT([&] { device.pack(matrix); }, refuses("int4 in groups of 64"));
}

TEST(Float8Test, RoundsToTheNearestCodeAndSaturates) {
  for (uint32_t code = 0; code < 0x7e; ++code) {
    const float value = decode(CodeType::fp8, code);
    const float middle = (value + decode(CodeType::fp8, code + 1)) / 2;
    EXPECT_EQ(static_cast<float>(Float8(value)), value);
    EXPECT_EQ(Float8(std::nextafter(middle, 0.0F)).bits, code);
    EXPECT_EQ(Float8(-middle).bits, 0x80 | (code + code % 2));
  }
  EXPECT_EQ(static_cast<float>(Float8(-INFINITY)), -448);
  EXPECT_THAT(static_cast<float>(Float8(NAN)), ::testing::IsNan());
}

}  // namespace
}  // namespace tercel::testing
