#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tercel {

/// A value in a JSON file that we did not write. Reading it as the wrong kind throws a `CheckpointError` that
/// names the file and the key. A missing value and null are both *absent*.
///
/// A setting is used, known to be harmless, or refused. In a closed format, where any key may change the
/// arithmetic, the reader ends with `refuse_unread`. In an open one such as config.json, where tools leave
/// notes, it calls `expect` on each key that transformers obeys and Tercel does not. A file remembers which
/// of its keys were read, so only one thread at a time may read it.
class Settings {
 public:
  static constexpr size_t kMaxBytes = 100'000'000;
  static constexpr int64_t kMaxValues = 3'000'000;  ///< a parsed value takes far more memory than its text
  static constexpr int kMaxDepth = 64;

  /// An absent value.
  Settings() = default;

  enum class Root : uint8_t { object, list };

  static Settings parse(std::string_view text, std::string file, Root kind = Root::object);
  static Settings read(const std::filesystem::path& path, Root kind = Root::object);
  static Settings read_if_present(const std::filesystem::path& path, Root kind = Root::object);

  explicit operator bool() const { return value_ != nullptr; }
  bool is_list() const;
  bool is_text() const;
  bool is_empty() const;                 ///< absent, or an empty string, list or object
  bool has(std::string_view key) const;  ///< true even if the key's value is null

  Settings operator[](std::string_view key) const;
  /// This value, or `other` if this is absent and that is not.
  Settings operator|(const Settings& other) const { return !*this && other ? other : *this; }

  // These return the fallback for an absent value, and throw if there is no fallback.
  int64_t integer(int64_t least, int64_t most, std::optional<int64_t> fallback = {}) const;
  double number(std::optional<double> fallback = {}) const;
  double positive(std::optional<double> fallback = {}) const;
  bool flag(std::optional<bool> fallback = {}) const;
  std::string text(std::optional<std::string_view> fallback = {}) const;

  // The items of a list, and the members of an object. Both are empty for an absent value.
  std::vector<Settings> items() const;
  std::vector<std::pair<std::string, Settings>> members() const;

  /// Refuses any value but an empty one or `neutral`, which is JSON or a bare word.
  void expect(std::string_view neutral, std::string_view reason = {}) const;
  /// Refuses the first key of this object that was never looked up, unless it is empty or is `harmless`.
  void refuse_unread(std::span<const std::string_view> harmless = {}) const;

  /// Throws "<file>: <key> is <value>, expected <expectation>".
  [[noreturn]] void refuse(std::string_view expectation) const;

 private:
  struct Document;

  Settings child(const nlohmann::json* value, std::string key) const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_ = nullptr;
  std::string key_;
};

}  // namespace tercel
