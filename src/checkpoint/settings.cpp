#include "checkpoint/settings.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "checkpoint/input_file.h"
#include "core/check.h"
#include "core/json_scanner.h"

namespace tercel {
namespace {

/// Estimates the number of values in JSON text without parsing it.
int64_t count_values(std::string_view json) {
  JsonScanner scanner;
  return std::ranges::count_if(json, [&](char c) {
    scanner.push(c);
    return !scanner.in_string() && (c == ',' || c == '[' || c == '{');
  });
}

}  // namespace

struct Settings::Document {  // NOLINT(bugprone-exception-escape): the JSON type's destructor may allocate
  std::string file;
  nlohmann::json root;
  mutable std::unordered_set<const nlohmann::json*> looked_up;
};

Settings Settings::parse(std::string_view text, std::string file, Root kind) {
  require<CheckpointError>(text.size() <= kMaxBytes, "{} holds too much JSON: the limit is 100 MB", file);
  require<CheckpointError>(!is_nested_beyond(text, kMaxDepth), "{} is nested more than {} deep", file,
                           kMaxDepth);
  require<CheckpointError>(std::ssize(text) <= kMaxValues || count_values(text) <= kMaxValues,
                           "{} holds more than {} values", file, kMaxValues);
  auto document = std::make_shared<Document>();
  document->file = std::move(file);
  try {
    document->root = nlohmann::json::parse(text);
  } catch (const nlohmann::json::parse_error& error) {
    fail<CheckpointError>("{} is not valid JSON in UTF-8, at byte {}", document->file, error.byte);
  } catch (const nlohmann::json::out_of_range&) {
    fail<CheckpointError>("{} holds a number that is too large", document->file);
  }
  require<CheckpointError>(kind == Root::list ? document->root.is_array() : document->root.is_object(),
                           "{} does not hold a JSON {}", document->file,
                           kind == Root::list ? "list" : "object");
  Settings root;
  root.value_ = &document->root;
  root.document_ = std::move(document);
  return root;
}

Settings Settings::read(const std::filesystem::path& path, Root kind) {
  return parse(InputFile(path).text(0, kMaxBytes + 1), path.string(), kind);
}

Settings Settings::read_if_present(const std::filesystem::path& path, Root kind) {
  std::error_code error;
  return std::filesystem::exists(std::filesystem::symlink_status(path, error)) ? read(path, kind)
                                                                               : Settings();
}

Settings Settings::child(const nlohmann::json* value, std::string key) const {
  Settings child;
  child.document_ = document_;
  child.value_ = value && !value->is_null() ? value : nullptr;
  child.key_ = std::move(key);
  return child;
}

bool Settings::is_list() const { return value_ && value_->is_array(); }
bool Settings::is_text() const { return value_ && value_->is_string(); }

bool Settings::is_empty() const { return !value_ || value_->empty() || (is_text() && text().empty()); }

bool Settings::has(std::string_view key) const { return value_ && value_->contains(std::string(key)); }

Settings Settings::operator[](std::string_view key) const {
  if (value_ && !value_->is_object()) refuse("an object");
  const std::string name(key);
  const nlohmann::json* value = has(key) ? &value_->at(name) : nullptr;
  if (value) document_->looked_up.insert(value);
  return child(value, key_.empty() ? name : key_ + "." + name);
}

int64_t Settings::integer(int64_t least, int64_t most, std::optional<int64_t> fallback) const {
  if (!value_ && fallback) return *fallback;
  const double value = value_ && value_->is_number() ? value_->get<double>() : NAN;
  if (!(value >= static_cast<double>(least) && value <= static_cast<double>(most)) ||
      value != std::floor(value)) {
    refuse(least == most ? std::to_string(least) : fmt::format("a whole number from {} to {}", least, most));
  }
  return static_cast<int64_t>(value);
}

double Settings::number(std::optional<double> fallback) const {
  if (!value_ && fallback) return *fallback;
  if (!value_ || !value_->is_number()) refuse("a number");
  return value_->get<double>();
}

double Settings::positive(std::optional<double> fallback) const {
  if (value_ && number() <= 0) refuse("a positive number");
  return number(fallback);
}

bool Settings::flag(std::optional<bool> fallback) const {
  if (!value_ && fallback) return *fallback;
  if (!value_ || !value_->is_boolean()) refuse("true or false");
  return value_->get<bool>();
}

std::string Settings::text(std::optional<std::string_view> fallback) const {
  if (!value_ && fallback) return std::string(*fallback);
  if (!value_ || !value_->is_string()) refuse("a string");
  return value_->get<std::string>();
}

std::vector<Settings> Settings::items() const {
  std::vector<Settings> items;
  if (!value_) return items;
  if (!is_list()) refuse("a list");
  for (const auto& item : *value_) items.push_back(child(&item, fmt::format("{}[{}]", key_, items.size())));
  return items;
}

std::vector<std::pair<std::string, Settings>> Settings::members() const {
  std::vector<std::pair<std::string, Settings>> members;
  if (!value_) return members;
  if (!value_->is_object()) refuse("an object");
  for (const auto& [name, value] : value_->items())
    members.emplace_back(name, child(&value, key_.empty() ? quote(name) : key_ + "." + quote(name)));
  return members;
}

void Settings::expect(std::string_view neutral, std::string_view reason) const {
  if (is_empty()) return;
  const auto parsed = nlohmann::json::parse(neutral, nullptr, /*allow_exceptions=*/false);
  if (parsed.is_discarded() ? is_text() && text() == neutral : *value_ == parsed) return;
  refuse(fmt::format("{}{}{}", neutral, reason.empty() ? "" : ": ", reason));
}

void Settings::refuse_unread(std::span<const std::string_view> harmless) const {
  for (const auto& [name, member] : members()) {
    if (member.is_empty() || document_->looked_up.contains(member.value_)) continue;
    if (std::ranges::find(harmless, name) == harmless.end())
      member.refuse("no such setting: Tercel does not apply it, and it may change the results");
  }
}

void Settings::refuse(std::string_view expectation) const {
  const std::string shown = value_ ? quote(value_->is_string() ? text() : value_->dump()) : "missing";
  fail<CheckpointError>("{}: {} is {}, expected {}", document_ ? document_->file : "settings", key_, shown,
                        expectation);
}

}  // namespace tercel
