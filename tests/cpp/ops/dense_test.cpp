// Dense products of many rows, as whole sequences have them.
#include <fmt/core.h>

#include <cmath>
#include <set>

#include "backends/gpu/plan.h"
#include "support/device.h"

namespace tercel::testing {
namespace {

struct Size {
  int32_t rows;
  int32_t outputs;
  int32_t inputs;
};

/// None is a whole number of tiles.
constexpr Size kSizes[] = {{1, 8, 8},         {70, 203, 72},      {500, 760, 1000},  {440, 1500, 776},
                           {500, 2298, 776},  {500, 4000, 776},   {4000, 760, 776},  {2000, 2040, 2040},
                           {2000, 3064, 776}, {16200, 2297, 776}, {130, 20001, 520}, {21, 776, 2760},
                           {3, 20000, 840}};

TEST(DensePlanTest, TheSizesReachEveryShapeAndBothClusters) {
  std::set<int32_t> shapes;
  std::set<int32_t> clusters;
  for (const auto [rows, outputs, inputs] : kSizes) {
    const auto weight = gpu::PackedWeight::layout(gpu::Format::dense, DType::float16, outputs, inputs);
    const gpu::DenseTiling tiling =
        gpu::plan_dense_tiles({"cuda", "H100", 132, 0, true}, {weight, rows}).dense;
    shapes.insert(tiling.shape);
    clusters.insert(tiling.cluster);
  }
  EXPECT_EQ(shapes.size(), std::size(gpu::kDenseShapes));
  EXPECT_EQ(clusters.size(), 2);
}

class DenseTest : public OpTest {
 protected:
  static constexpr int32_t kDistinctRows = 7;  // which spares the reference the rest

  static Floats repeated(const Floats& rows, int64_t width, int64_t count) {
    Floats all(count * width);
    for (size_t i = 0; i < all.size(); ++i) all[i] = rows[i % rows.size()];
    return all;
  }

  /// With the values beside the output, which must stay as they were.
  Floats product(Device& on, Linear op, const Size& size, int32_t rows) const {
    const auto [_, outputs, inputs] = size;
    const int64_t stride = round_up(outputs + 1, 8);
    op.input = on.matrix(repeated(random_floats(kDistinctRows * inputs, 1), inputs, rows), inputs, dtype);
    op.weight = on.pack(
        dense_matrix(random_floats(int64_t{outputs} * inputs, 2, 1 / std::sqrt(static_cast<float>(inputs))),
                     inputs, dtype));
    op.bias = outputs % 2 == 1 ? nullptr : on.put(random_floats(outputs, 3));
    op.output =
        on.matrix(repeated(random_floats(kDistinctRows * stride, 4), stride, rows), stride, op.output.dtype);
    op.output.columns = outputs;
    on->linear(on.context(), op);
    return on.fetch(op.output);
  }
};

TEST_P(DenseTest, EveryEndingMatchesTheReference) {
  const Linear forms[] = {{.output = {.dtype = dtype}},
                          {.activation = Activation::gelu, .output = {.dtype = dtype}},
                          {.activation = Activation::gelu_tanh, .output = {.dtype = DType::float32}},
                          {.accumulate = true, .output = {.dtype = dtype}},
                          {.accumulate = true, .output = {.dtype = DType::float32}}};
  const bool is_forced = !GetParam().kernel.empty();
  for (const Size& size : std::span(kSizes).first(is_forced ? std::size(kSizes) : 2)) {
    for (const Linear& form : forms) {
      if (is_forced && form.accumulate && size.outputs % 8 != 0) continue;
      Device reference({"reference", dtype});
      const Floats expected = product(reference, form, size, kDistinctRows);
      EXPECT_TRUE(are_close(product(device, form, size, size.rows),
                            repeated(expected, std::ssize(expected) / kDistinctRows, size.rows),
                            tolerance_of(dtype)))
          << fmt::format("{} rows of {} to {}, in form {}", size.rows, size.inputs, size.outputs,
                         &form - forms);
    }
  }
}

TEST_P(DenseTest, GeluIsAccurateOverTheWholeLine) {
  Floats points{-6e4, -300, 300, 6e4};
  for (int i = -142; i < 142; ++i) points.push_back(static_cast<float>(i) / 16);
  for (const auto& [activation, tolerance] :
       {std::pair{Activation::gelu, 1e-6}, {Activation::gelu_tanh, 6e-6}}) {
    const auto activated = [&, activation = activation](Device& on) {
      const Linear op{.input = on.matrix(Floats(8), 8, dtype),
                      .weight = on.pack(dense_matrix(Floats(points.size() * 8), 8, dtype)),
                      .bias = on.put(points),
                      .activation = activation,
                      .output = on.blank(1, std::ssize(points), DType::float32)};
      on->linear(on.context(), op);
      return on.fetch(op.output);
    };
    Device reference({"reference", dtype});
    EXPECT_TRUE(are_close(activated(device), activated(reference), tolerance));
  }
}

INSTANTIATE_TEST_SUITE_P(On, DenseTest, ::testing::ValuesIn(targets("linear/dense-tiles")), name_of_target);

}  // namespace
}  // namespace tercel::testing
