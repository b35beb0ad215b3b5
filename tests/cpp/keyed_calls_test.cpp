#include <nlohmann/json.hpp>

#include "support/reply_checks.h"

namespace tercel::testing {
namespace {

const ReplyFormat kQwenReply{.calls = kQwenCoder, .argument_types = kTypesOfF};
const ReplyFormat kGlmReply{.calls = kGlm, .argument_types = kTypesOfF};

std::string qwens_call(const std::string& key, const std::string& value) {
  return "<tool_call>\n<function=f>\n<parameter=" + key + ">\n" + value +
         "\n</parameter>\n</function>\n</tool_call>";
}

std::string glms_call(const std::string& key, const std::string& value) {
  return "<tool_call>f<arg_key>" + key + "</arg_key><arg_value>" + value + "</arg_value></tool_call>";
}

void expect_value(const std::string& key, const std::string& value, const std::string& json) {
  const std::string expected = "[call]f[arguments]{\"" + key + "\": " + json + "}";
  expect_at_every_split(kQwenReply, qwens_call(key, value), expected);
  expect_at_every_split(kGlmReply, glms_call(key, value), expected);
}

TEST(KeyedCallsTest, ReadsQwenCodersCalls) {
  expect_at_every_split(
      kQwenReply,
      "Two:\n\n<tool_call>\n<function=f>\n<parameter=s>\nhi\n</parameter>\n<parameter=a b>\n2\n"
      "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n"
      "</tool_call>\nDone",
      R"([content]Two:[call]f[arguments]{"s": "hi", "a b": 2}[call]g[arguments]{}[content]Done)");
}

TEST(KeyedCallsTest, ForgivesTheTagsThatQwenCoderLeavesOut) {
  for (const char* reply :
       {"<function=f>\n<parameter=s>\n1\n</parameter>\n<parameter=a>\n2\n</parameter>\n"
        "</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=s>\n1\n<parameter=a>\n2\n</function>",
        "<tool_call><function=f><parameter=s>1</parameter> <parameter=a>2</parameter></tool_call>"})
    expect_at_every_split(kQwenReply, reply, R"([call]f[arguments]{"s": "1", "a": 2})");
}

TEST(KeyedCallsTest, ReadsGlmsCallsWithOrWithoutLineBreaks) {
  ReplyFormat glm = kGlmReply;
  glm.thoughts = thinking(ThoughtSyntax::Start::optional);
  for (const char* reply :
       {"\n<think>Hm.</think>\nSo.\n<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>hi</arg_value>\n"
        "<arg_key>a</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n<tool_call>g\n</tool_call>",
        "<think>Hm.</think>So.<tool_call>f<arg_key>s</arg_key><arg_value>hi</arg_value>"
        "<arg_key>a</arg_key><arg_value>2</arg_value></tool_call><tool_call>g</tool_call>"})
    expect_at_every_split(
        glm, reply, R"([reasoning]Hm.[content]So.[call]f[arguments]{"s": "hi", "a": 2}[call]g[arguments]{})");
}

TEST(KeyedCallsTest, AStringKeepsEveryByte) {
  expect_value("s", "", R"("")");
  expect_value("s", "\n  \"你\" \\\t\x01\n", R"("\n  \"你\" \\\t\u0001\n")");
  expect_value("s", "null", R"("null")");
  expect_value("s", "[7]", R"("[7]")");
  expect_value("s", "a</parameter> b</arg_value> c</tool_call><",
               R"("a</parameter> b</arg_value> c</tool_call><")");
}

TEST(KeyedCallsTest, OtherValuesAreJsonOrPython) {
  expect_value("n", "null", "null");
  expect_value("n", "None", "null");
  expect_value("n", "None of it", R"("None of it")");
  expect_value("n", "true", R"("true")");
  expect_value("a", " -1.5e3 ", "-1.5e3");
  expect_value("a", "True", "true");
  expect_value("a", "{'b': [False, 'c']}", R"({"b": [false, "c"]})");
  expect_value("a", "[\n1]", "[\n1]");
  const std::string tags = R"(["</parameter></function></arg_value></tool_call>"])";
  expect_value("a", tags, tags);
  for (const std::string text : {"007", "1 or 2", "[1], b=2", "[1", "{a}"})
    expect_value("a", text, '"' + text + '"');
  expect_value("a", std::string("1\0", 2), R"("1\u0000")");
  expect_at_every_split(kQwenReply, qwens_call("a", "\"open"), R"([call]f[arguments]{"a": "\"open"})");
}

TEST(KeyedCallsTest, LosesNothingOfABrokenCall) {
  for (const char* reply : {"Use <tool_call> tags", "<tool_call></tool_call>", "a <function=f> b", " <func",
                            R"(<tool_call>{"name": "f"}</tool_call>)", "<tool_call>f<arg_"}) {
    expect_only_content(kQwenReply, reply);
    expect_only_content(kGlmReply, reply);
  }
  expect_at_every_split(kGlmReply, "<tool_call>f<arg_key>s</arg_key><arg>1",
                        R"([call]f[arguments]{"s": [content]<arg>1)");
  const std::string start = "<tool_call>f<arg_key>a</arg_key><arg_value>";
  expect_at_every_split(kGlmReply, start + "cut </arg", R"([call]f[arguments]{"a": "cut </arg)");
  expect_at_every_split(kGlmReply, start + "[1, ", R"([call]f[arguments]{"a": [1, )");
  expect_at_every_split(kGlmReply, start + "b</arg_value><", R"([call]f[arguments]{"a": "b")");
}

TEST(KeyedCallsTest, PassesOnAStringBeforeItIsComplete) {
  for (const std::string key : {"s", "n"}) {
    ReplyParser parser(kQwenReply);
    EXPECT_EQ(parser.push("<tool_call>\n<function=f>\n<parameter=" + key + ">\nnorth sea\n").back().text,
              "{\"" + key + "\": \"north sea");
  }
}

TEST(KeyedCallsTest, AnyValueGivesValidJson) {
  constexpr std::array kWords = {"None", "true", "[", "]", "{", "}",  "'", "\"\"",
                                 "\\",   ":",    ",", ")", "1", "\n", "你"};
  constexpr std::string_view kHead = "[call]f[arguments]";
  for (uint32_t seed = 0; seed < 3000; ++seed) {
    std::mt19937 random(seed);
    std::string value;
    for (size_t count = random() % 6; count > 0; --count) value += kWords[random() % kWords.size()];
    const std::string parts = parse(kQwenReply, {qwens_call("a", value)});
    ASSERT_TRUE(parts.starts_with(kHead) && nlohmann::json::accept(parts.substr(kHead.size()))) << parts;
  }
}

TEST(KeyedCallsTest, AnyJumbleGivesTheSameInAnyChunks) {
  constexpr auto kWords = std::to_array<std::string_view>(
      {"<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=s>", "<parameter=a>",
       "</parameter>", "<tool_call>f<arg_key>a</arg_key>", "<arg_key>n</arg_key>", "<arg_value>",
       "</arg_value>", "None", "[", "]", "\"", "\n", "<", "7", "你"});
  for (uint32_t seed = 0; seed < 4000; ++seed)
    expect_same_in_any_chunks(seed % 2 == 0 ? kQwenReply : kGlmReply, kWords, seed);
}

}  // namespace
}  // namespace tercel::testing
