#include "models/reranker.h"

#include <algorithm>
#include <cctype>

#include "checkpoint/input_file.h"

namespace tercel {
namespace {

constexpr size_t kModelCardBytes = size_t{1} << 16;  // enough for the metadata that precedes the title

/// Download tools and users change a name's case and separators.
std::string folded_name(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) {
    return static_cast<char>(c == '_' || c == ' ' ? '-' : std::tolower(c));
  });
  return name;
}

/// In the Hugging Face cache, the folder is models--OWNER--NAME/snapshots/COMMIT.
std::string checkpoint_name(const std::filesystem::path& folder) {
  std::filesystem::path path = (std::filesystem::absolute(folder) / "").lexically_normal().parent_path();
  if (path.parent_path().filename() == "snapshots") path = path.parent_path().parent_path();
  return path.filename().string();
}

/// The first top-level heading of README.md, or nothing.
std::string model_card_title(const std::filesystem::path& folder) {
  std::error_code error;
  if (!std::filesystem::is_regular_file(folder / "README.md", error)) return {};
  constexpr std::string_view kHeading = "\n# ";
  const std::string card = "\n" + InputFile(folder / "README.md").text(0, kModelCardBytes);
  const size_t heading = card.find(kHeading);
  if (heading == std::string::npos) return {};
  const size_t start = heading + kHeading.size();
  return card.substr(start, card.find('\n', start) - start);
}

}  // namespace

bool RerankerRecipe::is_claimed_by(const std::filesystem::path& folder, const Settings& config) const {
  if (const Settings stated = config[flag]) return stated.flag();
  const std::string wanted = folded_name(name);
  return folded_name(checkpoint_name(folder)).find(wanted) != std::string::npos ||
         folded_name(model_card_title(folder)).starts_with(wanted);
}

}  // namespace tercel
