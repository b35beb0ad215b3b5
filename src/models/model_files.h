#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf.h"

namespace tercel {

/// A checkpoint's files: those of a folder in Hugging Face's layout, or what a GGUF file says in their place.
class ModelFiles {
 public:
  /// `adapter` is optional: a folder whose tokenizer and generation_config.json, if it has them, replace
  /// these.
  explicit ModelFiles(std::filesystem::path path, std::filesystem::path adapter = {});

  const std::filesystem::path& path() const { return path_; }
  bool is_gguf() const { return gguf_.has_value(); }

  Settings config() const;
  /// One of the JSON files, or an absent value. A GGUF file's tokenizer.json comes without its merges.
  Settings read_if_present(std::string_view name) const;
  Checkpoint weights(const Settings& config) const;

 private:
  std::filesystem::path path_;
  std::filesystem::path adapter_;
  std::optional<GgufFile> gguf_;
};

/// The text of the JSON file of this name that a GGUF file stands for. Empty if it stands for no such file.
std::string text_in_gguf(const GgufFile& file, std::string_view name, bool with_merges);

/// Throws `CheckpointError` for a GGUF file, saying that `purpose` needs a folder.
void refuse_gguf(const std::filesystem::path& path, std::string_view purpose);

}  // namespace tercel
