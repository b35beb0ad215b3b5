#include "tercel/engine.h"

#include <cmath>
#include <future>
#include <random>
#include <thread>

#include "support/device.h"
#include "support/requests.h"

namespace tercel::testing {
namespace {

std::vector<uint32_t> allowing(int32_t token) {
  std::vector<uint32_t> mask((TinyModel::kVocabulary + 31) / 32);
  mask[token / 32] = 1U << token % 32;
  return mask;
}

class EngineTest : public ::testing::TestWithParam<std::string> {
 protected:
  /// Of logits, after the whole of a tiny model.
  static double tolerance() { return GetParam() == "cpu" ? 2e-5 : 8e-3; }

  EngineOptions options{.device = GetParam(),
                        .quantize_activations = false,
                        .cache_bytes = 1 << 20,
                        .max_batch = 16,
                        .page_size = 16};
};

TEST_P(EngineTest, LogitsMatchTheReferenceForEachKindOfModel) {
  for (const char* kind :
       {"{}", TinyModel::kGptq, R"({"model_type": "qwen3", "head_dim": 24})",
        R"({"model_type": "mistral", "sliding_window": 7, "tie_word_embeddings": true})",
        R"({"model_type": "gpt2", "n_layer": 2, "n_embd": 48, "n_head": 3, "n_positions": 64})"}) {
    const TinyModel model(kind);
    const Ints prompt = random_prompt(21);
    EXPECT_TRUE(are_close(Engine(model.path(), options).logits(prompt),
                          Engine(model.path(), {.device = "reference"}).logits(prompt), tolerance()))
        << kind;
  }
}

// A GPU's tokens may differ at a near tie, so the reference judges each answer rather than writing its own.
TEST_P(EngineTest, DecodesGreedilyThroughBatchesChunksAndPreemption) {
  const TinyModel model(TinyModel::kGptq);
  options.cache_bytes = 2 * 2 * 16 * (GetParam() == "cpu" ? 4 : 2) * 16 * 11;
  options.step_tokens = 24;
  Engine engine(model.path(), options);
  Engine reference(model.path(), {.device = "reference"});
  std::vector<Request> requests(11);
  for (int32_t i = 0; i < 11; ++i) requests[i] = greedy(random_prompt(3 + i, i), 16);

  const std::vector<Output> outputs = run_together(engine, requests);
  EXPECT_GT(engine.stats().preemptions, 0);
  for (size_t i = 0; i < requests.size(); ++i) {
    Ints tokens = requests[i].prompt;
    ASSERT_EQ(outputs[i].token_ids.size(), 16);
    tokens.insert(tokens.end(), outputs[i].token_ids.begin(), outputs[i].token_ids.end());
    const Floats logits = reference.logits(tokens);
    for (size_t at = requests[i].prompt.size(); at < tokens.size(); ++at) {
      const auto row = std::span(logits).subspan((at - 1) * TinyModel::kVocabulary, TinyModel::kVocabulary);
      ASSERT_NEAR(row[tokens[at]], std::ranges::max(row), 2 * tolerance())
          << "request " << i << ", token " << at;
    }
  }
}

// The reference keeps a whole sequence in one page, so it never frees any.
TEST_P(EngineTest, SlidingWindowsDecodeAndReusePrefixesInASmallCache) {
  const TinyModel model(kMixedWindows);
  options.cache_bytes = 2 * 16 * (GetParam() == "cpu" ? 4 : 2) * 16 * 24;
  options.step_tokens = 24;
  Engine engine(model.path(), options);
  Engine reference(model.path(), {.device = "reference", .page_size = 256});
  ASSERT_EQ(engine.info().cache_tokens, 96);
  ASSERT_EQ(engine.info().max_context, 192);

  const auto check_answer = [&](const Request& request, const Output& output) {
    Request whole = next_turn(request, output);
    whole.scores_prompt = true;
    const Floats all = logprobs_of(reference.generate(whole).prompt_logprobs);
    const auto first = all.begin() + std::ssize(request.prompt) - 1;
    EXPECT_TRUE(are_close(logprobs_of(output.logprobs), Floats(first, first + 8), tolerance()));
  };
  const Request first = greedy(random_prompt(142), 8);
  const Output answer = engine.generate(first);
  check_answer(first, answer);

  const std::vector<Request> requests{next_turn(first, answer), greedy(random_prompt(9, 1), 8),
                                      greedy(random_prompt(45, 2), 8)};
  const std::vector<Output> outputs = run_together(engine, requests);
  EXPECT_EQ(outputs[0].cached_tokens, engine.info().device.has_one_order ? 144 : 128);
  for (size_t i = 0; i < requests.size(); ++i) check_answer(requests[i], outputs[i]);
  EXPECT_EQ(engine.stats().free_pages, engine.stats().total_pages);
}

TEST_P(EngineTest, AMaskedRequestWaitsWithoutHoldingOthersUp) {
  const TinyModel model;
  Engine engine(model.path(), options);
  RequestId id = 0;
  auto answer =
      start(engine, {.prompt = {1, 2}, .max_tokens = 3, .masked = true}, &id,
            [&](const Output& piece) { engine.set_mask(piece.id, allowing(piece.token_ids[0] + 40)); });
  EXPECT_EQ(engine.generate(greedy({3}, 2)).token_ids.size(), 2);
  engine.set_mask(id, allowing(7));
  EXPECT_EQ(answer.get().token_ids, (Ints{7, 47, 87}));
}

TEST_P(EngineTest, PenaltiesCountTheTokenThatIsStillOnTheDevice) {
  const TinyModel model;
  Request request = greedy({5}, 12);
  request.sampling.repetition_penalty = 100;
  Ints tokens = Engine(model.path(), options).generate(request).token_ids;
  std::ranges::sort(tokens);
  EXPECT_EQ(std::ranges::adjacent_find(tokens), tokens.end());
}

TEST_P(EngineTest, StopsAtEveryEndToken) {
  const TinyModel model(R"({"eos_token_id": 9})");
  model.write("generation_config.json", R"({"eos_token_id": [9, 150]})");
  Engine engine(model.path(), options);
  for (const int32_t end : {9, 150}) {
    RequestId id = 0;
    auto answer = start(engine, {.prompt = {1}, .masked = true}, &id);
    engine.set_mask(id, allowing(end));
    EXPECT_EQ(answer.get().finish_reason, FinishReason::stop);
  }
}

TEST_P(EngineTest, NoEndComesBeforeMinTokens) {
  const TinyModel model(R"({"eos_token_id": 9})");
  Request request = greedy({5}, 12);
  request.logit_bias = {{9, 100}, {8, 70}, {7, 40}};
  request.stop_tokens = {8};
  request.min_tokens = 3;
  EXPECT_EQ(Engine(model.path(), options).generate(request).token_ids, (Ints{7, 7, 7, 9}));
}

TEST_P(EngineTest, ScoresAPromptAsItsLogitsDo) {
  const TinyModel model;
  Engine engine(model.path(), options);
  const Ints prompt = random_prompt(40);
  const Floats logits = Engine(model.path(), {.device = "reference"}).logits(prompt);
  Floats expected;
  for (size_t at = 1; at < prompt.size(); ++at) {
    const auto row = std::span(logits).subspan((at - 1) * TinyModel::kVocabulary, TinyModel::kVocabulary);
    double mass = 0;
    for (const float logit : row) mass += std::exp(logit);
    expected.push_back(static_cast<float>(row[prompt[at]] - std::log(mass)));
  }
  for (const int32_t max_tokens : {0, 2}) {  // the second time, its pages are in the prefix cache
    Request request = greedy(prompt, max_tokens);
    request.scores_prompt = true;
    const Output output = engine.generate(request);
    EXPECT_EQ(output.token_ids.size(), max_tokens);
    EXPECT_TRUE(are_close(logprobs_of(output.prompt_logprobs), expected, tolerance()));
  }
}

TEST_P(EngineTest, ACachedPrefixGivesTheSameLogprobs) {
  const TinyModel model;
  Engine engine(model.path(), options);
  Request request = greedy(random_prompt(37), 3);
  request.logit_bias = {{7, 100}};
  const Output first = engine.generate(request);
  const Output second = engine.generate(request);
  EXPECT_EQ(first.cached_tokens, 0);
  EXPECT_EQ(second.cached_tokens, 32);
  EXPECT_EQ(logprobs_of(second.logprobs), logprobs_of(first.logprobs));
}

TEST_P(EngineTest, NeverChoosesThePaddingOfTheOutputLayer) {
  const TinyModel model;
  model.write("tokenizer.json",
              R"({"decoder": {"type": "ByteLevel"}, "model": {"vocab": {"a": 0, "b": 1}}})");
  const Output output = Engine(model.path(), options).generate({.prompt = {1}, .seed = 1, .max_tokens = 8});
  EXPECT_THAT(output.text, ::testing::MatchesRegex("[ab]{8}"));
}

TEST_P(EngineTest, CancellingReturnsThePages) {
  const TinyModel model;
  Engine engine(model.path(), options);
  auto answer =
      start(engine, greedy({1}, 200), nullptr, [&](const Output& piece) { engine.cancel(piece.id); });
  EXPECT_EQ(answer.get().finish_reason, FinishReason::cancelled);
  EXPECT_EQ(engine.stats().free_pages, engine.stats().total_pages);
}

TEST_P(EngineTest, StaysWithinTheContext) {
  const TinyModel model;
  options.max_context = 16;
  Engine engine(model.path(), options);
  const Output output = engine.generate(greedy(random_prompt(13), 100));
  EXPECT_EQ(output.token_ids.size(), 3);
  EXPECT_EQ(output.finish_reason, FinishReason::length);
  EXPECT_THAT([&] { engine.generate(greedy(random_prompt(16), 1)); },
              refuses("16 tokens, too many for the context of 16"));
  EXPECT_THAT([&] { engine.generate(greedy({200}, 1)); }, refuses("the token 200"));
}

INSTANTIATE_TEST_SUITE_P(On, EngineTest, ::testing::ValuesIn(device_names()),
                         [](const auto& info) { return as_identifier(info.param); });

#if TERCEL_WITH_CPU
TEST(CpuEngineTest, AQuarterOfFullAttentionsCacheHoldsGemma3At32k) {
  nlohmann::json config = nlohmann::json::parse(kMixedWindows);
  config.update({{"num_hidden_layers", 62}, {"sliding_window", 1024}, {"max_position_embeddings", 131072}});
  for (int32_t i = 0; i < 62; ++i)
    config["layer_types"][i] = i % 6 == 5 ? "full_attention" : "sliding_attention";
  const TinyModel model(config.dump().c_str());
  EngineOptions options{.device = "cpu",
                        .threads = 1,
                        .dtype = DType::float16,
                        .cache_bytes = int64_t{62} * 32768 * 2 * 16 * 2 / 4,
                        .step_tokens = 2048};
  EXPECT_GE(Engine(model.path(), options).info().max_context, 32768);
  options.max_context = 65536;
  EXPECT_THROW(Engine(model.path(), options), OutOfMemory);
}

TEST(CpuEngineTest, APausedRequestMakesWayAndResumesWithTheSameTokens) {
  const TinyModel model;
  Engine engine(model.path(),
                {.device = "cpu", .threads = 1, .cache_bytes = 64 << 10, .max_batch = 1, .page_size = 8});
  const int32_t context = engine.info().max_context;
  Request request = greedy(random_prompt(context - 40), 30);
  request.sampling.temperature = 0.8;
  request.seed = 7;
  const Output expected = engine.generate(request);

  RequestId id = 0;
  bool has_paused = false;
  auto answer = start(engine, request, &id, [&](const Output& piece) {
    if (!std::exchange(has_paused, true)) engine.set_paused(piece.id, true);
  });
  EXPECT_EQ(engine.generate(greedy(random_prompt(context - 9, 1), 8)).token_ids.size(), 8);
  EXPECT_EQ(engine.stats().preemptions, 1);
  engine.set_paused(id, false);
  EXPECT_EQ(answer.get().token_ids, expected.token_ids);
}

// Most telling under ThreadSanitizer.
TEST(CpuEngineTest, EveryRequestEndsEvenIfItCameDuringShutdown) {
  const TinyModel model;
  int unfinished = 0;
  Listener again;
  {
    Engine engine(model.path(), {.device = "cpu", .threads = 1, .cache_bytes = 64 << 10});
    again = [&](const Output& piece) {
      if (piece.finish_reason == FinishReason::none) return;
      --unfinished;
      engine.submit(greedy({1}, 1), again);
      ++unfinished;
    };
    unfinished = 1;
    engine.submit(greedy({1}, 1), again);
  }
  EXPECT_EQ(unfinished, 0);
}

TEST(CpuEngineTest, ManyThreadsMaySubmitSteerAndCancel) {
  const TinyModel model;
  Engine engine(model.path(),
                {.device = "cpu", .threads = 3, .cache_bytes = 64 << 10, .max_batch = 4, .page_size = 8});
  const auto client = [&](uint32_t seed) {
    for (int32_t i = 0; i < 40; ++i) {
      Request request = greedy(random_prompt(1 + i, seed % 2), 6);
      request.masked = i % 3 == 0;
      RequestId id = 0;
      auto answer =
          start(engine, request, &id, [&](const Output& piece) { engine.set_mask(piece.id, allowing(5)); });
      engine.set_paused(id, true);
      engine.set_mask(id, allowing(5));
      EXPECT_FALSE(engine.stats().failure);
      i % 5 == 0 ? engine.cancel(id) : engine.set_paused(id, false);
      const Output output = answer.get();
      EXPECT_TRUE(output.token_ids.size() == 6 ||
                  (i % 5 == 0 && output.finish_reason == FinishReason::cancelled));
    }
  };
  {
    std::vector<std::jthread> clients(6);
    for (uint32_t seed = 0; seed < clients.size(); ++seed) clients[seed] = std::jthread(client, seed);
  }
  EXPECT_EQ(engine.stats().free_pages, engine.stats().total_pages);
}
#endif

}  // namespace
}  // namespace tercel::testing
