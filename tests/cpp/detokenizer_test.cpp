#include "text/detokenizer.h"

#include <gmock/gmock.h>

#include "support/files.h"

namespace tercel::testing {
namespace {

using ::testing::ElementsAre;
using Texts = std::vector<std::string>;

/// What each piece releases, and then the end.
Texts released(const Texts& pieces, const Texts& stops = {}) {
  const Vocabulary vocabulary{pieces};
  Detokenizer detokenizer(vocabulary, {.stop = stops});
  Texts texts;
  for (int32_t token = 0; token < std::ssize(pieces); ++token) texts.push_back(detokenizer.push(token));
  texts.push_back(detokenizer.flush());
  return texts;
}

TEST(DetokenizerTest, NeverSplitsACharacter) {
  EXPECT_THAT(released({"\xf0\x9f", "\xab", "\xa8"}), ElementsAre("", "", "🫨", ""));
  EXPECT_THAT(released({"a\xe4\xbd", "\xa0\xe5", "\xa5\xbd"}), ElementsAre("a", "你", "好", ""));
}

TEST(DetokenizerTest, ReplacesWhatIsNotUtf8) {
  EXPECT_THAT(released({"\xe4\xbd", "x", "\xed\xa0", "\xf0"}),
              ElementsAre("", "\uFFFDx", "\uFFFD\uFFFD", "", "\uFFFD"));
}

TEST(DetokenizerTest, HoldsBackWhatMayBecomeAStopString) {
  EXPECT_THAT(released({"DEF", "G", "HI", "JK"}, {"DEFGHIJ"}), ::testing::Each(""));
  EXPECT_THAT(released({"DEF", "G", "HI", "X"}, {"DEFGHIJ"}), ElementsAre("", "", "", "DEFGHIX", ""));
  EXPECT_THAT(released({"aa", "a", "b!"}, {"!", "aab"}), ElementsAre("", "a", "", ""));
  EXPECT_THAT(released({"xDE"}, {"DEF"}), ElementsAre("x", "DE"));
}

TEST(DetokenizerTest, AStopStringCountsOnlyIfItEndsInATokenThatMayStop) {
  const Vocabulary vocabulary{{"a", "b", "c"}};
  Detokenizer detokenizer(vocabulary, {.stop = {"ab"}, .shows_stop = true});
  std::string text;
  for (const int32_t token : {0, 1, 2, 0, 1}) text += detokenizer.push(token, false);
  text += detokenizer.push(0);
  EXPECT_EQ(detokenizer.stop(), "");
  text += detokenizer.push(1);
  EXPECT_EQ(detokenizer.stop(), "ab");
  EXPECT_EQ(text + detokenizer.flush(), "abcabab");
}

TEST(DetokenizerTest, ReadsByteLevelVocabularies) {
  TERCEL_NEEDS_GOLDEN("tokenizers/gpt2");
  const Vocabulary vocabulary = Vocabulary::read(Settings::read(golden("tokenizers/gpt2/tokenizer.json")));
  std::ifstream lines(golden("tokenizers/gpt2/cases.out"));
  std::string texts;
  for (std::string line; std::getline(lines, line); texts += "\n__ggml_vocab_test__\n") {
    Detokenizer detokenizer(vocabulary, {});
    std::istringstream tokens(line);
    for (int32_t token = 0; tokens >> token;) texts += detokenizer.push(token);
  }
  EXPECT_EQ(texts, read_file(golden("tokenizers/gpt2/cases.inp")));
}

TEST(DetokenizerTest, ReadsSentencePieceVocabularies) {
  const Vocabulary vocabulary = Vocabulary::read(Settings::parse(R"({
    "added_tokens": [{"id": 0, "content": "<s>", "special": true}],
    "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1}]},
    "model": {"vocab": {"<s>": 0, "▁Hi": 1, "<0x0A>": 2}}})",
                                                                 "tokenizer.json"));
  const auto text_after = [&](int32_t last) {
    Detokenizer detokenizer(vocabulary, {.prompt = {last}});
    std::string text;
    for (const int32_t token : {1, 0, 2, 1, 99}) text += detokenizer.push(token);
    return text;
  };
  EXPECT_EQ(text_after(0), "Hi\n Hi");
  EXPECT_EQ(text_after(1), " Hi\n Hi");

  Detokenizer in_a_chat(vocabulary, {.prompt = {1}, .shown_tokens = {0}, .starts_text = true});
  EXPECT_EQ(in_a_chat.push(1), "Hi");
  EXPECT_EQ(in_a_chat.push(0), "<s>");
}

}  // namespace
}  // namespace tercel::testing
