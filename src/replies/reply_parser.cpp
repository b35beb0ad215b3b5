#include "replies/reply_parser.h"

#include <algorithm>
#include <utility>

namespace tercel {
namespace {

constexpr std::string_view kThink = "<think>";
constexpr std::string_view kEndThink = "</think>";
constexpr std::string_view kCall = "<tool_call>";
constexpr std::string_view kEndCall = "</tool_call>";
constexpr std::string_view kBareCall = "<|python_tag|>";

using Calls = ReplyFormat::Calls;
using Thinking = ReplyFormat::Thinking;

}  // namespace

ReplyParser::ReplyParser(ReplyFormat format) : format_(std::move(format)) {
  if (format_.thinking == Thinking::optional) state_ = State::opening;
  if (format_.thinking == Thinking::begun) enter(State::reasoning);
}

std::vector<ReplyPart> ReplyParser::push(std::string_view text) {
  for (const char c : text) read(c);
  return std::exchange(parts_, {});
}

std::vector<ReplyPart> ReplyParser::finish() {
  if (state_ == State::call && is_announced_) end_call();
  if (state_ == State::reasoning && spaces_ < held_.size()) emit(Kind::reasoning, held_);
  if (state_ != State::reasoning) emit(Kind::content, held_);
  held_.clear();
  spaces_ = 0;
  return std::exchange(parts_, {});
}

void ReplyParser::read(char c) {
  if (follows_tag_ && is_space(c)) return;
  follows_tag_ = false;
  switch (state_) {
    case State::opening: return read_opening(c);
    case State::between: return read_between(c);
    case State::call: return read_call(c);
    case State::reasoning:
      if (read_until(c, kEndThink, Kind::reasoning)) enter(State::between);
      return;
    case State::content:
      if (format_.calls != Calls::tagged) return emit(Kind::content, {&c, 1});
      if (read_until(c, kCall, Kind::content)) begin_call();
  }
}

/// At the very start, where reasoning may begin.
void ReplyParser::read_opening(char c) {
  if (is_space(c) && spaces_ == held_.size()) ++spaces_;
  held_ += c;
  const std::string_view tag = std::string_view(held_).substr(spaces_);
  if (tag == kThink) return enter(State::reasoning);
  if (!kThink.starts_with(tag)) reread_as(State::between);
}

/// Before the content and after each call, where a bare call may begin or a tagged one may close.
void ReplyParser::read_between(char c) {
  const bool is_bare = format_.calls == Calls::bare;
  if (spaces_ == held_.size()) {
    if (follows_call_ && (c == '}' || (is_bare && (c == ';' || c == ',')))) return enter(State::between);
    if (is_bare && c == '{') {
      begin_call();
      return read_call(c);
    }
    if (is_space(c)) ++spaces_;
  }
  held_ += c;
  const std::string_view expected = is_bare ? kBareCall : follows_call_ ? kEndCall : "";
  const std::string_view tag = std::string_view(held_).substr(spaces_);
  if (!tag.empty() && tag == expected) return enter(State::between);
  if (!expected.starts_with(tag)) reread_as(State::content);
}

/// Passes text on, but for white space and whatever may be the start of the tag. True once it holds all the
/// tag.
bool ReplyParser::read_until(char c, std::string_view tag, Kind kind) {
  const size_t matched = held_.size() - spaces_;
  if (c != tag[matched] && (matched > 0 || !is_space(c))) {
    emit(kind, std::exchange(held_, {}));
    spaces_ = 0;
    if (matched > 0) return read_until(c, tag, kind);
    emit(kind, {&c, 1});
    return false;
  }
  if (is_space(c)) ++spaces_;
  held_ += c;
  return held_.size() - spaces_ == tag.size();
}

void ReplyParser::read_call(char c) {
  const CallReader::Status status = call_.push(c);
  if (!is_announced_) {
    const std::string& name = call_.name();
    const bool is_only_json =
        format_.calls == Calls::bare &&
        (call_.is_unusual() || (!name.empty() && std::ranges::count(format_.tools, name) == 0));
    if (is_only_json || (name.empty() && status != CallReader::Status::reading)) {
      emit(Kind::content, std::exchange(held_, {}));
      held_ += c;
      return reread_as(State::content);
    }
    held_ += c;
    if (name.empty()) return;
    emit(Kind::call, name);
    is_announced_ = true;
  }
  const std::string arguments = call_.take_arguments();
  has_arguments_ |= !arguments.empty();
  emit(Kind::arguments, arguments);
  if (status != CallReader::Status::reading) end_call();
  if (status == CallReader::Status::broken) read(c);
}

/// After a tag: what was held is not text, and nor is the white space to come.
void ReplyParser::enter(State state) {
  state_ = state;
  held_.clear();
  spaces_ = 0;
  follows_tag_ = true;
}

void ReplyParser::begin_call() {
  state_ = State::call;
  call_ = {};
  is_announced_ = has_arguments_ = false;
}

void ReplyParser::end_call() {
  if (!has_arguments_) emit(Kind::arguments, "{}");
  follows_call_ = true;
  enter(State::between);
}

void ReplyParser::reread_as(State state) {
  state_ = state;
  spaces_ = 0;
  for (const char c : std::exchange(held_, {})) read(c);
}

void ReplyParser::emit(Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (parts_.empty() || parts_.back().kind != kind || kind == Kind::call) parts_.push_back({kind});
  parts_.back().text += text;
}

}  // namespace tercel
