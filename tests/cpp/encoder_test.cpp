#include "tercel/encoder.h"

#include <random>
#include <thread>

#include "support/device.h"
#include "support/tiny_model.h"

namespace tercel::testing {
namespace {

constexpr const char* kBert =
    R"({"model_type": "bert", "hidden_size": 64, "num_attention_heads": 2, "max_position_embeddings": 80})";
constexpr const char* kGpt2 =
    R"({"model_type": "gpt2", "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1,
        "max_position_embeddings": 80, "vocab_size": 203})";

std::vector<EncoderInput> random_inputs(const Ints& lengths) {
  std::mt19937 random(lengths.size());
  std::vector<EncoderInput> inputs;
  for (const int32_t length : lengths) {
    EncoderInput& input = inputs.emplace_back(EncoderInput{Ints(length), Ints(length)});
    std::ranges::generate(input.tokens, [&] { return random() % TinyModel::kVocabulary; });
    std::ranges::generate(input.types, [&] { return random() % 2; });
  }
  return inputs;
}

class EncoderTest : public ::testing::TestWithParam<std::string> {
 protected:
  static double tolerance() { return GetParam() == "cpu" ? 1e-4 : 2e-2; }

  const TinyModel bert{kBert};
};

TEST_P(EncoderTest, BatchesMatchTheReferenceOnOneSequenceAtATime) {
  const TinyModel gpt2(kGpt2);
  const auto inputs = random_inputs({1, 80, 7, 33, 2, 35, 5});
  for (const auto& [model, encoding] :
       {std::pair{&bert, Encoding::hidden_states}, {&bert, Encoding::embedding}, {&gpt2, Encoding::logits}}) {
    Encoder reference(model->path(), {.device = "reference"});
    Floats expected;
    for (const EncoderInput& input : inputs)
      std::ranges::copy(reference.encode({&input, 1}, encoding).values, std::back_inserter(expected));

    std::vector<int64_t> progress;
    Encoder encoder(model->path(), {.device = GetParam(), .batch_tokens = 90});
    const Encoded encoded = encoder.encode(inputs, encoding, [&](int64_t done) { progress.push_back(done); });
    EXPECT_EQ(encoded.rows, encoding == Encoding::embedding ? 7 : 163);
    EXPECT_TRUE(are_close(encoded.values, expected, tolerance()));
    EXPECT_THAT(progress, ::testing::ElementsAre(3, 7));
  }
}

TEST_P(EncoderTest, PaddingMayHoldAnything) {
  Encoder encoder(bert.path(), {.device = GetParam()});
  const auto states = [&](const EncoderInput& input) {
    return encoder.encode({&input, 1}, Encoding::hidden_states).values;
  };
  EXPECT_EQ(states({{5, 6, -100, 1 << 30}, {0, 1, 9, -1}, {1, 1, 0, 0}}), states({{5, 6}, {0, 1}}));
  EXPECT_NE(states({{0, 5, 6}, {}, {0, 1, 1}}), states({{5, 6}}))
      << "padding on the left moves the positions";
}

TEST_P(EncoderTest, ThreadsGetTheirOwnResults) {
  Encoder encoder(bert.path(), {.device = GetParam()});
  const auto work = [&](int32_t length) {
    return encoder.encode(random_inputs({length, 3}), Encoding::embedding).values;
  };
  const Floats expected[] = {work(4), work(5)};
  std::vector<std::jthread> threads;
  for (const int32_t i : {0, 1}) {
    threads.emplace_back([&, i] {
      for (int round = 0; round < 3; ++round) EXPECT_EQ(work(4 + i), expected[i]);
    });
  }
}

TEST_P(EncoderTest, RefusesBadInputs) {
  Encoder encoder(bert.path(), {.device = GetParam()});
  const std::pair<EncoderInput, const char*> cases[] = {
      {{}, "no tokens"},           {{{1}, {}, {0}}, "no tokens"},
      {{Ints(81)}, "limit is 80"}, {{{200}}, "token 200"},
      {{{-1}}, "token -1"},        {{{1}, {2}}, "type 2"},
      {{{1, 2}, {0}}, "1 types"},  {{{1, 2}, {}, {1}}, "mask of 1"}};
  for (const auto& bad : cases)
    EXPECT_THAT([&] { encoder.encode({&bad.first, 1}, Encoding::embedding); }, refuses(bad.second));
  EXPECT_THAT([&] { encoder.encode({}, Encoding::logits); }, refuses("no head"));
}

INSTANTIATE_TEST_SUITE_P(On, EncoderTest, ::testing::ValuesIn(device_names()),
                         [](const auto& info) { return as_identifier(info.param); });

}  // namespace
}  // namespace tercel::testing
