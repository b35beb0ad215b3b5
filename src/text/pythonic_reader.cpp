#include "text/pythonic_reader.h"

#include <cctype>
#include <nlohmann/json.hpp>
#include <utility>

namespace tercel {
namespace {

constexpr size_t kLongestWord = 512;  // so that text which is no call is not held back for long

bool is_in_word(char c) {
  const auto byte = static_cast<unsigned char>(c);
  return byte >= 0x80 || std::isalnum(byte) != 0 ||
         std::string_view("_.+-*").find(c) != std::string_view::npos;
}

/// The JSON for a constant or a number, or nothing if the word is neither.
std::string scalar_as_json(std::string word) {
  if (word == "True") return "true";
  if (word == "False") return "false";
  if (word == "None") return "null";
  // Unlike JSON, Python allows 1_000, +1, .5 and 5.
  std::erase(word, '_');
  if (word.starts_with('+')) word.erase(0, 1);
  if (word.starts_with('.') || word.starts_with("-.")) {
    word.insert(word.find('.'), "0");
  } else if (word.ends_with('.')) {
    word += '0';
  }
  return nlohmann::json::accept(word) ? word : "";
}

}  // namespace

PythonicReader::Status PythonicReader::push(char c) {
  if (string_) {
    const PythonString::Status status = string_->push(c, arguments_);
    if (status == PythonString::Status::reading) return Status::reading;
    if (status == PythonString::Status::broken) return Status::broken;
    string_.reset();
    end_value();
    if (status == PythonString::Status::complete) return Status::reading;
  }
  if (is_in_word(c)) return push_word(c);
  if (!word_.empty() && !end_word()) return Status::broken;
  return is_space(c) ? Status::reading : push_punctuation(c);
}

std::string PythonicReader::take_arguments() { return std::exchange(arguments_, {}); }

PythonicReader::Status PythonicReader::push_word(char c) {
  const bool takes_word = expects_ == Expects::name || expects_ == Expects::keyword ||
                          (expects_ == Expects::value && (!is_unpacked_ || !closers_.empty()));
  if (!takes_word || word_.size() == kLongestWord) return Status::broken;
  word_ += c;
  return Status::reading;
}

/// Returns false if the word cannot stand in its place.
bool PythonicReader::end_word() {
  if (expects_ == Expects::name) {
    name_ = std::exchange(word_, {});
    expects_ = Expects::parenthesis;
    return is_tool_name(name_);
  }
  if (expects_ == Expects::keyword) {
    is_unpacked_ = word_ == "**" && !has_keyword_;
    keyword_ = std::exchange(word_, {});
    expects_ = is_unpacked_ ? Expects::value : Expects::equals;
    return true;
  }
  const std::string scalar = scalar_as_json(word_);
  if (scalar.empty()) return false;
  word_.clear();
  begin_value();
  arguments_ += is_key_ ? '"' + scalar + '"' : scalar;
  end_value();
  return true;
}

PythonicReader::Status PythonicReader::push_punctuation(char c) {
  if (expects_ == Expects::value) return push_value(c);
  if (expects_ == Expects::comma) return push_after_value(c);
  if (expects_ == Expects::keyword && c == ')') return close_call();
  if (expects_ == Expects::parenthesis && c == '(') {
    expects_ = Expects::keyword;
    return Status::reading;
  }
  if (expects_ == Expects::equals && c == '=') {
    arguments_ += (std::exchange(has_keyword_, true) ? ", \"" : "{\"") + keyword_ + "\": ";
  } else if (expects_ == Expects::colon && c == ':') {
    arguments_ += ": ";
  } else {
    return Status::broken;
  }
  expects_ = Expects::value;
  is_key_ = may_close_ = false;
  return Status::reading;
}

/// Reads the first byte of a string or a container, or the bracket that closes one with no further item.
PythonicReader::Status PythonicReader::push_value(char c) {
  if (may_close_ && c == closers_.back()) return push_after_value(c);
  if (is_unpacked_ && closers_.empty() && c != '{') return Status::broken;
  if (c == '"' || c == '\'') {
    begin_value();
    arguments_ += '"';
    string_.emplace(c);
    return Status::reading;
  }
  if (is_key_ || (c != '{' && c != '[' && c != '(')) return Status::broken;
  begin_value();
  arguments_ += c == '{' ? '{' : '[';
  closers_ += c == '{' ? '}' : c == '[' ? ']' : ')';
  is_key_ = c == '{';
  may_close_ = true;
  return Status::reading;
}

PythonicReader::Status PythonicReader::push_after_value(char c) {
  if (closers_.empty()) {
    if (c == ')') return close_call();
    expects_ = Expects::keyword;
    return c == ',' && !is_unpacked_ ? Status::reading : Status::broken;
  }
  if (c == ',') {
    expects_ = Expects::value;
    is_key_ = closers_.back() == '}';
    may_close_ = owes_comma_ = true;
    return Status::reading;
  }
  if (c != closers_.back()) return Status::broken;
  arguments_ += c == '}' ? '}' : ']';
  closers_.pop_back();
  is_key_ = owes_comma_ = false;
  end_value();
  return Status::reading;
}

PythonicReader::Status PythonicReader::close_call() {
  if (!is_unpacked_) arguments_ += has_keyword_ ? "}" : "{}";
  return Status::complete;
}

void PythonicReader::begin_value() {
  if (std::exchange(owes_comma_, false)) arguments_ += ", ";
}

void PythonicReader::end_value() {
  expects_ = is_key_ ? Expects::colon : Expects::comma;
  may_close_ = false;
}

}  // namespace tercel
