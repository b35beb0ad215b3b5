// Within a `Phase`, a row's result has the same bits whatever the kernel, the tiles and the rest of the
// batch.
#include <fmt/core.h>

#include <utility>

#include "ops/attention_problem.h"
#include "support/blocks.h"
#include "support/int4.h"

namespace tercel::testing {
namespace {

Floats slice(const Floats& values, int64_t first, int64_t count, int64_t width) {
  return {values.begin() + first * width, values.begin() + (first + count) * width};
}

class LinearPhaseTest : public OpTest {
 protected:
  static constexpr int64_t kInputs = 1100;
  static constexpr int64_t kOutputs = 136;

  /// Rows of one fixed input, with the weight already packed for `on`.
  Floats multiply(Device& on, Linear op, int64_t first, int64_t rows) const {
    const int64_t width = op.gated ? kOutputs / 2 : kOutputs;
    op.input = on.matrix(slice(input_, first, rows, kInputs), kInputs, DType::float32);
    op.norm.weight = on.put(random_floats(kInputs, 5, 0.1, 1));
    op.bias = on.put(random_floats(kOutputs, 7));
    op.output = on.matrix(slice(input_, first, rows, width), width, op.output.dtype);
    on->linear(on.context(), op);
    return on.fetch(op.output);
  }

  const Ints counts_ = GetParam().kernel.ends_with("few-rows") ? Ints{2, 8}
                       : GetParam().device.starts_with("emulated")
                           ? Ints{3, 18}
                           : Ints{2, 5, 9, 17, 33, 70, 130, 300, 1100};
  const Floats input_ = random_floats(counts_.back() * kInputs, 1);
};

TEST_P(LinearPhaseTest, ARowHasTheBitsThatItHasAlone) {
  Device usual({GetParam().device, dtype});
  const HostMatrix int4 = random_int4(kOutputs, kInputs, 64, false);
  const HostMatrix dense = dense_matrix(random_floats(kOutputs * kInputs, 2, 0.03), kInputs, dtype);
  const HostMatrix fp8 = random_codes(CodeType::fp8, kOutputs, kInputs, 128, true);
  const std::pair<const HostMatrix&, Linear> cases[] = {
      {fp8, {.accumulate = true}},
      {int4,
       {.norm = {Norm::Kind::rms},
        .activation = Activation::silu,
        .gated = true,
        .output = {.dtype = dtype}}},
      {int4, {.accumulate = true}},
      {dense, {.norm = {Norm::Kind::layer}}},
      {dense, {.activation = Activation::gelu_tanh, .accumulate = true, .output = {.dtype = dtype}}}};
  for (const auto& [matrix, form] : cases) {
    const int64_t width = form.gated ? kOutputs / 2 : kOutputs;
    Linear batched = form;
    Linear alone = form;
    batched.weight = device.pack(matrix);
    alone.weight = usual.pack(matrix);
    batched.phase = Phase::prefill;
    for (const int32_t rows : counts_) {
      batched.decode_rows = rows - rows / 3;
      const Floats all = multiply(device, batched, 0, rows);
      for (const int64_t row : {batched.decode_rows - 1, int64_t{rows - 1}}) {
        alone.phase = row < batched.decode_rows ? Phase::decode : Phase::prefill;
        EXPECT_EQ(slice(all, row, 1, width), multiply(usual, alone, row, 1))
            << fmt::format("row {} of {}", row, rows);
      }
    }
  }
}

TEST_P(LinearPhaseTest, ARowOfBlocksHasTheBitsThatItHasAlone) {
  constexpr int64_t kWidth = 1024;
  Device usual({GetParam().device, dtype});
  for (const BlockType type : {BlockType::q4_k, BlockType::q6_k}) {
    const auto last_row = [&](Device& on, int64_t rows) {
      const Linear op{.input = on.matrix(slice(input_, counts_.back() - rows, rows, kWidth), kWidth, dtype),
                      .weight = on.pack(random_blocks(type, 24, kWidth)),
                      .output = on.blank(rows, 24, DType::float32),
                      .phase = Phase::decode};
      on->linear(on.context(), op);
      return slice(on.fetch(op.output), rows - 1, 1, 24);
    };
    const Floats alone = last_row(usual, 1);
    for (const int32_t rows : counts_)
      EXPECT_EQ(last_row(device, rows), alone) << rows << " rows of " << name_of(type);
  }
}

// A step with adapters norms the input beforehand, and gives the rows that have none an addend of zeros.
TEST_P(LinearPhaseTest, NormingFirstAndAddingZerosChangesNoBit) {
  Int4Matrix scattered = random_int4(kOutputs, kInputs, 64, false);
  for (int32_t k = 0; k < kInputs; ++k) scattered.order.push_back(k * 7 % kInputs);
  for (const Int4Matrix& matrix : {random_int4(kOutputs, kInputs, 128, true), scattered}) {
    for (const int32_t rows : {1, counts_.back()}) {
      Linear op{.input = device.matrix(slice(input_, 0, rows, kInputs), kInputs, DType::float32),
                .norm = {Norm::Kind::rms, device.put(random_floats(kInputs, 5, 0.1, 1))},
                .weight = device.pack(matrix),
                .activation = Activation::silu,
                .gated = true,
                .output = device.blank(rows, kOutputs / 2, dtype),
                .phase = Phase::prefill};
      device->linear(device.context(), op);
      const Floats plain = device.fetch(op.output);

      const DType own = device->info().has_float32 ? DType::float32 : dtype;
      const Normalize first{
          .input = op.input, .norm = std::exchange(op.norm, {}), .output = device.blank(rows, kInputs, own)};
      device->normalize(device.context(), first);
      op.input = first.output;
      op.addend = device.matrix(Floats(rows * kOutputs), kOutputs, own);
      device->linear(device.context(), op);
      EXPECT_EQ(device.fetch(op.output), plain) << rows << " rows";
    }
  }
}

// A 7B model's MLP is wide enough for the tilings that fill a whole GPU.
TEST_P(LinearPhaseTest, AWideGatedRowHasTheBitsThatItHasAlone) {
  if (GetParam().device != "cuda" && GetParam().device != "rocm")
    GTEST_SKIP() << "only a real GPU has the time";
  if (!GetParam().kernel.empty()) GTEST_SKIP() << "the planner's own choices are under test";
  constexpr int64_t kWide = 37888;
  const Linear form{
      .weight = device.pack(random_int4(kWide, kInputs, 128, true)), .gated = true, .phase = Phase::prefill};
  const auto last_row = [&](Activation activation, int64_t rows) {
    Linear op = form;
    op.activation = activation;
    op.input = device.matrix(slice(input_, counts_.back() - rows, rows, kInputs), kInputs, dtype);
    op.output = device.matrix(Floats(rows * kWide / 2), kWide / 2, dtype);
    device->linear(device.context(), op);
    return slice(device.fetch(op.output), rows - 1, 1, kWide / 2);
  };
  for (const Activation activation : {Activation::silu, Activation::gelu_tanh}) {
    const Floats alone = last_row(activation, 1);
    for (const int64_t rows : {9, 30, 64, 130, 600})
      EXPECT_EQ(last_row(activation, rows), alone) << rows << " rows";
  }
}

INSTANTIATE_TEST_SUITE_P(On, LinearPhaseTest, ::testing::ValuesIn(targets("linear")), name_of_target);

class AttentionPhaseTest : public OpTest {
 protected:
  static constexpr HeadShape kShape{3, 1, 32};
  static constexpr int64_t kQueryWidth = 96;

  /// Some positions of one fixed sequence, whose scores vary enough that the softmax must often rescale.
  struct Chunk {
    int32_t first;
    int32_t count;
  };

  AttentionProblem problem_of(const std::vector<Chunk>& chunks, Window window) const {
    AttentionProblem problem{
        .shape = kShape, .window = window, .layout = AttentionProblem::Layout::paged, .capacity = 8192};
    const auto append = [](Floats& to, const Floats& more) { to.insert(to.end(), more.begin(), more.end()); };
    for (const auto& [first, count] : chunks) {
      problem.queries.push_back(count);
      problem.keys.push_back(first + count);
      append(problem.q, slice(queries_, first, count, kQueryWidth));
      append(problem.k, slice(keys_, 0, first + count, kShape.head_size));
      append(problem.v, slice(values_, 0, first + count, kShape.head_size));
    }
    return problem;
  }

  /// The output for the last query of the last chunk.
  Floats last_row(const std::vector<Chunk>& chunks, Phase phase, Window window = kCausal) {
    Attention op = problem_of(chunks, window).place(device);
    op.phase = phase;
    device->attention(device.context(), op);
    const Floats output = device.fetch(op.output.data, dtype);
    return {output.end() - kQueryWidth, output.end()};
  }

  /// With one query for each sequence.
  Floats decode(const AttentionProblem& problem, const SharedPrefixes& shared) {
    Attention op = problem.place(device);
    op.query_extents.capacity = op.batch;
    op.phase = Phase::decode;
    op.shared = shared;
    device->attention(device.context(), op);
    return device.fetch(op.output.data, dtype);
  }

  const Floats queries_ = random_floats(3000 * kQueryWidth, 1, 4);
  const Floats keys_ = random_floats(int64_t{3000} * kShape.head_size, 2);
  const Floats values_ = random_floats(int64_t{3000} * kShape.head_size, 3);
};

TEST_P(AttentionPhaseTest, PrefillDoesNotDependOnTheChunks) {
  for (const Window window : {kCausal, Window{.left = 150, .right = 0}}) {
    const Floats alone = last_row({{299, 1}}, Phase::prefill, window);
    for (const int32_t first : {0, 130, 281})
      EXPECT_EQ(last_row({{5, 9}, {first, 300 - first}}, Phase::prefill, window), alone) << first;
  }
}

// On Hopper, a batch of only very short prompts takes the portable kernel.
TEST_P(AttentionPhaseTest, AShortPrefillDoesNotDependOnItsCompany) {
  for (const Chunk chunk : {Chunk{0, 1}, {0, 5}, {28, 4}, {61, 3}})
    EXPECT_EQ(last_row({{0, 200}, chunk}, Phase::prefill), last_row({chunk}, Phase::prefill)) << chunk.first;
}

TEST_P(AttentionPhaseTest, DecodeDoesNotDependOnWhoFoldsTheKeys) {
  for (const Window window : {kCausal, Window{.left = 1100, .right = 0}}) {
    const Floats alone = last_row({{2200, 1}}, Phase::decode, window);
    for (const int32_t others : {2, 4, 7, 11, 40, 300}) {
      std::vector<Chunk> chunks(others, {3, 1});
      chunks.push_back({2200, 1});
      EXPECT_EQ(last_row(chunks, Phase::decode, window), alone) << others << " others";
    }
    for (const int32_t drafts : {4, 15})
      EXPECT_EQ(last_row({{2200 - drafts, drafts + 1}}, Phase::decode, window), alone) << drafts << " drafts";
  }
}

TEST_P(AttentionPhaseTest, ReadingASharedPrefixOnceChangesNoBit) {
  AttentionProblem problem =
      problem_of({{40, 1}, {2100, 1}, {2048, 1}, {2999, 1}, {1024, 1}, {1500, 1}}, kCausal);
  problem.layout = AttentionProblem::Layout::packed;
  const Floats apart = decode(problem, {});
  EXPECT_EQ(decode(problem, {.count = 3,
                             .queries = {device.put(Ints{1, 4, 0}), device.put(Ints{3, 2, 0}), 10},
                             .keys = {device.put(Ints{41, 41, 0}), device.put(Ints{2048, 1024, 0}), 8192},
                             .lengths = device.put(Ints{0, 2048, 2048, 2048, 1024, 1024})}),
            apart);
  Device reference({"reference", dtype});
  EXPECT_TRUE(are_close(apart, problem.solve(reference), tolerance_of(dtype)));
}

TEST_P(AttentionPhaseTest, ASharedPrefixServesWideHeadsAndManyRows) {
  for (const auto& [shape, batch] : {std::pair{HeadShape{2, 1, 200}, 2}, {HeadShape{24, 1, 80}, 3}}) {
    AttentionProblem problem{.shape = shape,
                             .queries = Ints(batch, 1),
                             .keys = Ints(batch, 1030),
                             .window = kCausal,
                             .layout = AttentionProblem::Layout::packed};
    problem.q = random_floats(int64_t{batch} * shape.query_heads * shape.head_size, 4);
    for (int32_t i = 0; i < batch; ++i) {
      std::ranges::copy(random_floats(int64_t{1030} * shape.head_size, 5), std::back_inserter(problem.k));
      std::ranges::copy(random_floats(int64_t{1030} * shape.head_size, 6), std::back_inserter(problem.v));
    }
    const SharedPrefixes shared{.count = 1,
                                .queries = {.max_length = batch},
                                .keys = {.max_length = 1024},
                                .lengths = device.put(Ints(batch, 1024))};
    EXPECT_EQ(decode(problem, shared), decode(problem, {})) << shape.head_size;
  }
}

INSTANTIATE_TEST_SUITE_P(On, AttentionPhaseTest, ::testing::ValuesIn(targets()), name_of_target);

}  // namespace
}  // namespace tercel::testing
