// The input is a reply. In every format, it must give the same parts whole as it does a byte at a time.
#include "fuzzer.h"
#include "support/reply_formats.h"

namespace tercel::testing {
namespace {

using Kind = ReplyPart::Kind;
using Parts = std::vector<std::pair<Kind, std::string>>;

Parts parse(const auto& format, std::string_view reply, size_t chunk) {
  auto parser = parser_for(format);
  Parts all;
  const auto append = [&](const std::vector<ReplyPart>& parts) {
    for (const auto& [kind, text] : parts) {
      insist(!text.empty(), "a part has text");
      if (all.empty() || all.back().first != kind || kind == Kind::call) all.emplace_back(kind, "");
      all.back().second += text;
    }
  };
  for (size_t at = 0; at < reply.size(); at += chunk) append(parser.push(reply.substr(at, chunk)));
  append(parser.finish());
  return all;
}

Parts checked_parts(const auto& format, std::string_view reply) {
  Parts parts = parse(format, reply, reply.size());
  insist(parts == parse(format, reply, 1), "the cuts make no difference");
  bool follows_call = false;
  for (const auto& [kind, text] : parts) {
    insist(follows_call == (kind == Kind::arguments), "each call, and only a call, has arguments");
    follows_call = kind == Kind::call;
  }
  insist(!follows_call, "the last call has arguments");
  return parts;
}

}  // namespace

void fuzz(std::string_view input) {
  using enum ThoughtSyntax::Start;
  for (const CallSyntax& calls : kCallSyntaxes) {
    for (const auto start : {never, optional, begun}) {
      const Parts parts = checked_parts(ReplyFormat{thinking(start), calls, {"f"}, false, kTypesOfF}, input);
      if (calls.body == CallSyntax::Body::none && start == never && !input.empty())
        insist(parts == Parts{{Kind::content, std::string(input)}}, "a plain reply is only content");
    }
  }
  using enum HarmonyFormat::Start;
  for (const auto start : {header, thought, answer}) checked_parts(HarmonyFormat{start, true, {"f"}}, input);
}

}  // namespace tercel::testing
