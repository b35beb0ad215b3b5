#include <numeric>

#include "support/device.h"

namespace tercel::testing {
namespace {

using RowsTest = OpTest;

TEST_P(RowsTest, EmbedsGivenAndSampledTokens) {
  const Weight* table = device.pack(dense_matrix(repeat_each({10, 20, 30}, 21), 21, dtype));
  const Weight* positions = device.pack(dense_matrix(repeat_each({1, 2}, 21), 21, dtype));
  const Matrix output = device.blank(3, 21, DType::float32);
  device->embed(device.context(),
                {table, device.put(Ints{2, ~1, 0}), device.put(std::vector<Sampled>{{0}, {1}}), positions,
                 device.put(Ints{0, 1, 1}), output});
  EXPECT_EQ(device.fetch(output), repeat_each({31, 22, 12}, 21));
}

TEST_P(RowsTest, NormsMatchTheReference) {
  for (const Norm::Kind kind : {Norm::Kind::none, Norm::Kind::rms, Norm::Kind::layer}) {
    for (const int64_t width : {5, 64, 4100}) {
      EXPECT_TRUE(matches_reference([&](Device& on) {
        const Norm norm{kind, on.put(random_floats(width, 1)), on.put(random_floats(width, 2)), 1e-5};
        const Matrix output = on.blank(2, width, dtype);
        on->normalize(on.context(), {on.matrix(random_floats(3 * width, 3, 300, 1000), width, DType::float32),
                                     on.put(Ints{2, 0}), norm, output});
        return on.fetch(output);
      })) << width;
    }
  }
}

TEST_P(RowsTest, RotatesPartOfAHead) {
  const auto cached_key = [&](bool interleaved) {
    Floats qkv(96);
    std::iota(qkv.begin() + 32, qkv.begin() + 64, 1);
    const auto cache = [&] { return Heads{device.blank(1, 32, dtype).data, dtype}; };
    const RotaryAppend op{.qkv = device.matrix(qkv, 96, dtype),
                          .shape = {1, 1, 32},
                          .rotary = {device.put(repeat_each({0, 1}, 8)), 16, interleaved},
                          .positions = device.put(Ints{0}),
                          .slots = device.put(Ints{0}),
                          .page_size = 1,
                          .keys = cache(),
                          .values = cache()};
    device->rotary_append(device.context(), op);
    return device.fetch(op.keys.data, dtype);
  };
  const auto then_unrotated = [](Floats head) {
    head.resize(32);
    std::iota(head.begin() + 16, head.end(), 17);
    return head;
  };
  EXPECT_EQ(cached_key(false),
            then_unrotated({-9, -10, -11, -12, -13, -14, -15, -16, 1, 2, 3, 4, 5, 6, 7, 8}));
  EXPECT_EQ(cached_key(true),
            then_unrotated({-2, 1, -4, 3, -6, 5, -8, 7, -10, 9, -12, 11, -14, 13, -16, 15}));
}

TEST_P(RowsTest, NormsHeadsBeforeRotatingThem) {
  EXPECT_TRUE(matches_reference([&](Device& on) {
    const auto norm = [&](uint32_t seed) {
      return Norm{Norm::Kind::rms, on.put(random_floats(80, seed)), nullptr, 1e-6};
    };
    const auto cache = [&] { return Heads{on.put(Floats(2 * 2 * 80), dtype), dtype, 160, 80, 160}; };
    const RotaryAppend op{on.matrix(random_floats(400, 1, 3), 400, dtype),
                          {3, 1, 80},
                          norm(2),
                          norm(3),
                          {on.put(random_floats(160, 4, 0.5)), 80, true},
                          on.put(Ints{1}),
                          on.put(Ints{3}),
                          2,
                          cache(),
                          cache()};
    on->rotary_append(on.context(), op);
    Floats results = on.fetch(op.qkv);
    results.resize(240);
    for (const Heads& heads : {op.keys, op.values})
      std::ranges::copy(on.fetch(heads.data, dtype), std::back_inserter(results));
    return results;
  }));
}

INSTANTIATE_TEST_SUITE_P(On, RowsTest, ::testing::ValuesIn(targets()), name_of_target);

}  // namespace
}  // namespace tercel::testing
