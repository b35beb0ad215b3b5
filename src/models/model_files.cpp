#include "models/model_files.h"

#include "core/check.h"
#include "models/families/gguf.h"

namespace tercel {

ModelFiles::ModelFiles(std::filesystem::path path, std::filesystem::path adapter)
    : path_(std::move(path)), adapter_(std::move(adapter)) {
  if (GgufFile::is_at(path_)) gguf_.emplace(path_);
}

Settings ModelFiles::config() const {
  return gguf_ ? read_if_present("config.json") : Settings::read(path_ / "config.json");
}

Settings ModelFiles::read_if_present(std::string_view name) const {
  std::error_code error;
  const auto adapter_has = [&](std::string_view file) {
    return !adapter_.empty() && std::filesystem::exists(adapter_ / file, error);
  };
  // A tokenizer's files only make sense together.
  if (name != "config.json" && adapter_has(name == "generation_config.json" ? name : "tokenizer.json"))
    return Settings::read_if_present(adapter_ / name);
  if (!gguf_) return Settings::read_if_present(path_ / name);
  const std::string text = text_in_gguf(*gguf_, name, /*with_merges=*/false);
  return text.empty() ? Settings()
                      : Settings::parse(text, fmt::format("{}, read as {}", gguf_->name(), name));
}

Checkpoint ModelFiles::weights(const Settings& config) const {
  return gguf_ ? Checkpoint(*gguf_) : Checkpoint(path_, config);
}

std::string text_in_gguf(const GgufFile& file, std::string_view name, bool with_merges) {
  if (name == "config.json") return families::gguf_config(file);
  if (name == "generation_config.json") return families::gguf_generation_config(file);
  if (name == "tokenizer.json") return families::gguf_tokenizer(file, with_merges);
  if (name == "tokenizer_config.json") return families::gguf_tokenizer_config(file);
  return "";
}

void refuse_gguf(const std::filesystem::path& path, std::string_view purpose) {
  require<CheckpointError>(
      !GgufFile::is_at(path),
      "{} is a file, and {} needs a checkpoint's folder: from GGUF, Tercel only generates text",
      path.string(), purpose);
}

}  // namespace tercel
