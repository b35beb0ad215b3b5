// Offsets that do not fit 32 bits. The caches are huge, but only a few of their pages are ever touched.
#include <optional>

#include "ops/attention_problem.h"

namespace tercel::testing {
namespace {

class FarOffsetsTest : public OpTest {
 protected:
  static constexpr int64_t kElements = (int64_t{4} << 30) + (1 << 20);

  void SetUp() override {
    try {
      cache = device->allocate(kElements * size_of(dtype));
    } catch (const OutOfMemory& error) {
      GTEST_SKIP() << error.what();
    }
  }

  /// Appends one token of `value` to the row or page `outer`, and returns what attention then finds there.
  float store(const HeadShape& shape, const Heads& layout, Pages pages, int32_t outer,
              std::optional<float> value) {
    pages.table = device.put(Ints{outer});
    if (value) {
      const Heads token{device.put(Floats(shape.head_size, *value), dtype), dtype};
      device->rotary_append(device.context(), {.tokens = 1,
                                               .shape = shape,
                                               .keys = token,
                                               .values = token,
                                               .key_cache = layout,
                                               .value_cache = layout,
                                               .pages = pages});
    }
    Attention op = AttentionProblem{shape, {1}, {1}}.place(device);
    op.keys = op.values = layout;
    op.pages = pages;
    device->attention(device.context(), op);
    return device.fetch(op.output.data, dtype).back();
  }

  Buffer cache;
};

TEST_P(FarOffsetsTest, RowsAGibibyteApartStayApart) {
  const Heads layout{cache.data(), dtype, 1 << 30, 16, 16};
  EXPECT_EQ(store({1, 1, 16}, layout, {.stride = 1}, 0, 1), 1);
  EXPECT_EQ(store({1, 1, 16}, layout, {.stride = 1}, 4, 9), 9);
  EXPECT_EQ(store({1, 1, 16}, layout, {.stride = 1}, 2, 7), 7);
  EXPECT_EQ(store({1, 1, 16}, layout, {.stride = 1}, 0, std::nullopt), 1);
}

TEST_P(FarOffsetsTest, HighPagesAreFound) {
  const Heads layout{cache.data(), dtype, 16 * 8 * 128, 8 * 128, 128};
  const Pages pages{.stride = 1, .size = 16};
  const std::pair<int32_t, float> contents[] = {{0, 1}, {65536, 7}, {131072, 9}, {262144, 11}};
  for (const auto& [page, value] : contents) store({8, 8, 128}, layout, pages, page, value);
  for (const auto& [page, value] : contents)
    EXPECT_EQ(store({8, 8, 128}, layout, pages, page, std::nullopt), value);
}

/// Nothing is mapped just before so large a buffer. These heads leave whole parts of a kernel's tiles empty.
TEST_P(FarOffsetsTest, NothingBeforeTheCacheIsTouched) {
  for (const int32_t size : {8, 136}) {
    const Heads layout{cache.data(), dtype, int64_t{16} * size, size, size};
    EXPECT_EQ(store({1, 1, size}, layout, {.stride = 1, .size = 16}, 0, 3), 3);
  }
}

/// The emulator would commit all the memory.
std::vector<Target> real_targets() {
  std::vector<Target> all = targets("attention");
  std::erase_if(all, [](const Target& target) {
    return target.dtype != DType::float16 || target.device.starts_with("emulated");
  });
  return all;
}

INSTANTIATE_TEST_SUITE_P(On, FarOffsetsTest, ::testing::ValuesIn(real_targets()), name_of_target);

}  // namespace
}  // namespace tercel::testing
