// The input is a reply. In every format, it must give the same parts whole as it does a byte at a time.
#include "fuzzer.h"
#include "support/reply_formats.h"

namespace tercel::testing {
namespace {

using Kind = ReplyPart::Kind;
using Parts = std::vector<std::pair<Kind, std::string>>;

Parts parse(const ReplyFormat& format, std::string_view reply, size_t chunk) {
  ReplyParser parser(format);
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

}  // namespace

void fuzz(std::string_view input) {
  using enum ThoughtSyntax::Start;
  for (const CallSyntax& calls : kCallSyntaxes) {
    for (const auto start : {never, optional, begun}) {
      const ReplyFormat format{thinking(start), calls, {"f"}};
      const Parts parts = parse(format, input, input.size());
      insist(parts == parse(format, input, 1), "the cuts make no difference");
      bool follows_call = false;
      for (const auto& [kind, text] : parts) {
        insist(follows_call == (kind == Kind::arguments), "each call, and only a call, has arguments");
        follows_call = kind == Kind::call;
      }
      if (calls.body == CallSyntax::Body::none && start == never && !input.empty())
        insist(parts == Parts{{Kind::content, std::string(input)}}, "a plain reply is only content");
    }
  }
}

}  // namespace tercel::testing
