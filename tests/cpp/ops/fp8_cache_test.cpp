// Appending to a KV cache of FP8 codes, and attending over one.
#include <numeric>

#include "core/float16.h"
#include "ops/attention_problem.h"

namespace tercel::testing {
namespace {

class Fp8AttentionTest : public OpTest {
 protected:
  using Layout = AttentionProblem::Layout;

  ::testing::AssertionResult solves(AttentionProblem problem) {
    problem.has_fp8_cache = true;
    return matches_reference([&](Device& on) { return problem.solve(on); });
  }
};

TEST_P(Fp8AttentionTest, MatchesTheReference) {
  for (const int32_t size : {24, 64, 80, 128, 256}) {
    EXPECT_TRUE(solves({{4, 2, size}, {1, 1, 1}, {1, 70, 300}, kCausal, Layout::paged})) << size;
    EXPECT_TRUE(solves({{4, 1, size}, {5, 0, 20}, {37, 0, 20}, kCausal, Layout::paged})) << size;
  }
}

TEST_P(Fp8AttentionTest, TakesWindowsSmallPagesAndOtherLayouts) {
  EXPECT_TRUE(solves({{2, 1, 32}, {20, 3}, {150, 90}, {.left = 33, .right = 0}, Layout::paged, 8}));
  EXPECT_TRUE(solves({{2, 2, 32}, {9, 1}, {40, 9}, {}, Layout::bsnh}));
}

// The workspace has room to widen only one or two sequences of this capacity at a time.
TEST_P(Fp8AttentionTest, TakesABatchThatOutgrowsTheWorkspace) {
  if (GetParam().device.starts_with("emulated")) GTEST_SKIP() << "the emulator would take minutes";
  EXPECT_TRUE(
      solves({{2, 2, 128}, {40, 3, 0, 17, 60}, {40, 99, 5, 300, 70}, kCausal, Layout::paged, 64, 16000}));
}

INSTANTIATE_TEST_SUITE_P(On, Fp8AttentionTest, ::testing::ValuesIn(targets("attention")), name_of_target);

class Fp8AppendTest : public OpTest {};

// The identity matrix makes the keys and values known, so each code can be checked exactly.
TEST_P(Fp8AppendTest, StoresTheNearestCodeWithOrWithoutTheFusedEpilogue) {
  constexpr int64_t kSize = 16;
  constexpr int64_t kTokens = 8;
  Floats identity(9 * kSize * kSize);
  for (int64_t i = 0; i < 3 * kSize; ++i) identity[i * (3 * kSize + 1)] = 1;
  const Matrix x = device.matrix(random_floats(kTokens * 3 * kSize, 1, 100), 3 * kSize, dtype);
  const Floats given = device.fetch(x);
  Ints slots(kTokens);
  std::iota(slots.rbegin(), slots.rend(), 0);

  for (Status* status : {static_cast<Status*>(nullptr), device.new_status()}) {  // a GPU fuses only the first
    const auto cache = [&](float scale) {
      return Heads{
          device.put(Floats(kTokens * kSize, NAN), DType::float8), DType::float8, 4 * kSize, kSize, 0, scale};
    };
    const RotaryAppend append{.shape = {1, 1, kSize},
                              .key_cache = cache(0.25F),  // which saturates the largest
                              .value_cache = cache(32),
                              .pages = {.size = 4},
                              .slots = device.put(slots),
                              .status = status};
    device->project_qkv(device.context(),
                        {.input = x,
                         .weight = device.pack(dense_matrix(identity, 3 * kSize, dtype)),
                         .output = device.blank(kTokens, 3 * kSize, dtype)},
                        append);
    for (const int64_t part : {1, 2}) {
      const Heads& heads = part == 1 ? append.key_cache : append.value_cache;
      Floats expected(kTokens * kSize);
      for (int64_t i = 0; i < kTokens * kSize; ++i) {
        expected[slots[i / kSize] * kSize + i % kSize] =
            static_cast<float>(Float8(given[(i / kSize * 3 + part) * kSize + i % kSize] / heads.scale));
      }
      EXPECT_EQ(device.fetch(heads.data, DType::float8), expected);
    }
  }
}

TEST_P(Fp8AppendTest, OnlyACacheCanBeFloat8) {
  const Matrix codes = device.blank(1, 16, DType::float8);
  EXPECT_THAT([&] { device->normalize(device.context(), {.input = codes, .output = codes}); },
              refuses("only a KV cache"));
  Attention op = AttentionProblem{.queries = {1}, .keys = {1}}.place(device);
  op.keys.scale = 2;
  EXPECT_THAT([&] { device->attention(device.context(), op); }, refuses("has the scale 2"));
}

INSTANTIATE_TEST_SUITE_P(On, Fp8AppendTest, ::testing::ValuesIn(targets("linear")), name_of_target);

}  // namespace
}  // namespace tercel::testing
