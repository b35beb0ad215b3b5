#include "text/python_string.h"

#include <fmt/core.h>

#include <cctype>
#include <charconv>
#include <string_view>

namespace tercel {
namespace {

constexpr uint32_t kLastCodePoint = 0x10ffff;

void append_code_point(uint32_t code, std::string& json) {
  if (code > 0xffff) {  // JSON needs a surrogate pair
    json += fmt::format("\\u{:04x}", 0xd800 + ((code - 0x10000) >> 10));
    code = 0xdc00 + (code & 0x3ff);
  }
  json += fmt::format("\\u{:04x}", code);
}

/// Translates a backslash and the one character after it.
void append_short_escape(char c, std::string& json) {
  if (std::string_view("\"\\/bfnrt").find(c) != std::string_view::npos) {
    json += {'\\', c};
  } else if (c == 'a' || c == 'v') {
    append_to_json_string(c == 'a' ? '\a' : '\v', json);
  } else if (c != '\n') {  // a backslash before a line break joins the lines
    if (c != '\'')
      append_to_json_string('\\', json);  // Python keeps the backslash of an unknown escape, such as \d
    append_to_json_string(c, json);
  }
}

bool is_octal(char c) { return c >= '0' && c <= '7'; }

uint32_t number_in(std::string_view digits, int base) {
  uint32_t value = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
  return value;
}

}  // namespace

void append_to_json_string(char c, std::string& json) {
  if (const size_t at = std::string_view("\"\\\n\r\t").find(c); at != std::string_view::npos) {
    json += {'\\', R"("\nrt)"[at]};
  } else if (const auto byte = static_cast<unsigned char>(c); byte < 0x20) {
    append_code_point(byte, json);
  } else {
    json += c;
  }
}

PythonString::Status PythonString::push(char c, std::string& json) {
  if (delimiter_ > 0) return escape_.empty() ? push_content(c, json) : push_escape(c, json);
  if (c == quote_ && ++quotes_ < 3) return Status::reading;
  if (quotes_ == 2) {
    json += '"';
    return Status::was_complete;
  }
  delimiter_ = quotes_;
  quotes_ = 0;
  return c == quote_ ? Status::reading : push_content(c, json);
}

PythonString::Status PythonString::push_content(char c, std::string& json) {
  if (c == quote_) {
    if (++quotes_ < delimiter_) return Status::reading;
    json += '"';
    return Status::complete;
  }
  for (; quotes_ > 0; --quotes_) append_to_json_string(quote_, json);
  if (c == '\\') {
    escape_ = c;
  } else {
    append_to_json_string(c, json);
  }
  return Status::reading;
}

PythonString::Status PythonString::push_escape(char c, std::string& json) {
  const char kind = escape_.size() > 1 ? escape_[1] : c;
  const size_t hex_digits = kind == 'x' ? 2 : kind == 'u' ? 4 : kind == 'U' ? 8 : 0;
  if (is_octal(kind) && (!is_octal(c) || escape_.size() > 3)) {  // an octal escape has one to three digits
    append_code_point(number_in(escape_.substr(1), 8), json);
    escape_.clear();
    return push_content(c, json);
  }
  if (hex_digits > 0 && escape_.size() > 1 && std::isxdigit(static_cast<unsigned char>(c)) == 0)
    return Status::broken;
  escape_ += c;
  if (is_octal(kind) || escape_.size() < 2 + hex_digits) return Status::reading;

  if (hex_digits > 0) {
    const uint32_t code = number_in(escape_.substr(2), 16);
    if (code > kLastCodePoint) return Status::broken;
    append_code_point(code, json);
  } else {
    append_short_escape(c, json);
  }
  escape_.clear();
  return Status::reading;
}

}  // namespace tercel
