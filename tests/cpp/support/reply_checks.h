#pragma once

#include <gmock/gmock.h>

#include <array>
#include <random>
#include <span>

#include "support/reply_formats.h"

namespace tercel::testing {

/// All the parts, each run of one kind after a mark such as [call].
template <class Format = ReplyFormat>
std::string parse(const Format& format, const std::vector<std::string_view>& chunks) {
  constexpr std::array kMarks = {"[content]", "[reasoning]", "[call]", "[arguments]"};
  auto parser = parser_for(format);
  std::string all;
  std::string_view mark;
  const auto append = [&](const std::vector<ReplyPart>& parts) {
    for (const auto& [kind, text] : parts) {
      if (mark != kMarks[static_cast<int>(kind)]) all += mark = kMarks[static_cast<int>(kind)];
      all += text;
    }
  };
  for (const std::string_view chunk : chunks) append(parser.push(chunk));
  append(parser.finish());
  return all;
}

template <class Format = ReplyFormat>
void expect_at_every_split(const Format& format, std::string_view reply, std::string_view expected) {
  for (size_t first = 0; first <= reply.size(); ++first) {
    for (const size_t second : {first, std::min(first + 1, reply.size())}) {
      ASSERT_EQ(
          parse(format, {reply.substr(0, first), reply.substr(first, second - first), reply.substr(second)}),
          expected);
    }
  }
}

template <class Format = ReplyFormat>
void expect_only_content(const Format& format, const std::string& reply) {
  expect_at_every_split(format, reply, "[content]" + reply);
}

/// Draws a reply from the words, and expects the same parts from it whole and in chunks of random sizes.
template <class Format>
void expect_same_in_any_chunks(const Format& format, std::span<const std::string_view> words, uint32_t seed) {
  std::mt19937 random(seed);
  std::string whole;
  for (size_t count = random() % 32; count > 0; --count) whole += words[random() % words.size()];
  std::vector<std::string_view> chunks;
  for (std::string_view rest = whole; !rest.empty(); rest.remove_prefix(chunks.back().size()))
    chunks.push_back(rest.substr(0, random() % 12));
  ASSERT_EQ(parse(format, chunks), parse(format, {whole})) << whole;
}

}  // namespace tercel::testing
