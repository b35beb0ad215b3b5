#include "text/harmony_parser.h"

#include "support/reply_checks.h"

namespace tercel::testing {
namespace {

const HarmonyFormat kWithTools{.may_call = true, .tools = {"f"}};
const std::string kThought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";

TEST(HarmonyParserTest, SortsMessagesByChannel) {
  for (const char* end : {"", "<|return|>", "<|end|>", "<|end|><|start|>assistant<|chan"})
    expect_at_every_split(kWithTools, kThought + "<|channel|>final<|message|> 你 < b\n" + end,
                          "[reasoning]Hm.[content] 你 < b\n");
  expect_at_every_split(kWithTools,
                        kThought + kThought +
                            "<|channel|>commentary<|message|>A plan.<|end|>"
                            "<|channel|>final <|constrain|>json<|message|>{}",
                        "[reasoning]Hm.\nHm.[content]A plan.\n{}");
}

TEST(HarmonyParserTest, FindsTheRecipientAnywhereInTheHeader) {
  for (const char* header :
       {" to=functions.f<|channel|>commentary json", "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f<|constrain|>json", "<|channel|>analysis to=f code"}) {
    for (const char* end : {"", "<|call|>"})
      expect_at_every_split(kWithTools, kThought + header + R"(<|message|>{"a": 1})" + end,
                            R"([reasoning]Hm.[call]f[arguments]{"a": 1})");
  }
  expect_at_every_split(kWithTools, " to=functions.a.b<|channel|>commentary<|message|> ",
                        "[call]a.b[arguments]{}");
}

TEST(HarmonyParserTest, AMessageThatNobodyCanAnswerIsReasoning) {
  expect_at_every_split(kWithTools, "<|channel|>commentary to=python<|message|>1 + 1", "[reasoning]1 + 1");
  expect_at_every_split(HarmonyFormat{}, " to=functions.f<|channel|>commentary<|message|>{}",
                        "[reasoning]{}");
}

TEST(HarmonyParserTest, AQuotedMarkerIsText) {
  const std::string quote = "Write <|end|> or <|call|><|message|>, not <|en";
  expect_at_every_split(kWithTools, "<|channel|>final<|message|>" + quote, "[content]" + quote);
  const std::string json = R"({"a": "<|end|><|start|>assistant to=functions.f<|message|>"})";
  expect_at_every_split(kWithTools, "<|channel|>final<|message|>" + json, "[content]" + json);
  expect_at_every_split(kWithTools, " to=f<|message|>" + json + "<|call|>", "[call]f[arguments]" + json);
}

TEST(HarmonyParserTest, ContinuesAMessage) {
  expect_at_every_split(HarmonyFormat{HarmonyFormat::Start::answer}, " so.<|return|>", "[content] so.");
  expect_at_every_split(HarmonyFormat{HarmonyFormat::Start::thought},
                        " so.<|end|><|start|>assistant<|channel|>final<|message|>Yes",
                        "[reasoning] so.[content]Yes");
}

TEST(HarmonyParserTest, LosesNoTextThatLacksAHeader) {
  expect_only_content(kWithTools, " today <|message|>");
  const std::string endless = "<|channel|>analysis " + std::string(300, 'a');
  expect_at_every_split(kWithTools, endless, "[reasoning]" + endless);
  expect_at_every_split(kWithTools, "<|channel|>analy", "");
}

TEST(HarmonyParserTest, AnyJumbleGivesTheSameInAnyChunks) {
  constexpr auto kWords =
      std::to_array<std::string_view>({"<|start|>assistant", "<|channel|>", "analysis", "commentary", "final",
                                       " to=functions.f", "<|constrain|>", "<|message|>", "<|end|>",
                                       "<|call|>", "<|return|>", "<|", "{", "\"", "\n", " ", "你"});
  for (uint32_t seed = 0; seed < 4000; ++seed)
    expect_same_in_any_chunks(HarmonyFormat{static_cast<HarmonyFormat::Start>(seed % 3), seed % 5 > 0},
                              kWords, seed);
}

}  // namespace
}  // namespace tercel::testing
