#include "checkpoint/gguf.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "core/arithmetic.h"
#include "core/blocks.h"
#include "core/check.h"

namespace tercel {
namespace {

/// The types of values in the header.
enum ValueType : uint32_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kFlag, kText, kList, kU64, kI64, kF64 };

/// ggml's types of tensor, by their numbers.
constexpr std::string_view kTensorTypes[] = {
    "F32",     "F16",   "Q4_0",   "Q4_1",  "",         "",         "Q5_0",     "Q5_1",    "Q8_0",
    "Q8_1",    "Q2_K",  "Q3_K",   "Q4_K",  "Q5_K",     "Q6_K",     "Q8_K",     "IQ2_XXS", "IQ2_XS",
    "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S",    "IQ4_XS",   "I8",       "I16",     "I32",
    "I64",     "F64",   "IQ1_M",  "BF16",  "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0",   "TQ2_0",
    "",        "",      "",       "MXFP4", "NVFP4",    "Q1_0",     "Q2_0",     "F8_E4M3"};

/// Reads a header from some offset on, a buffer at a time.
class Cursor {
 public:
  Cursor(const InputFile& file, const std::string& name, size_t offset)
      : file_(file), name_(name), offset_(offset) {}

  size_t offset() const { return offset_; }

  /// The view lasts until the next read.
  std::string_view bytes(uint64_t count) {
    constexpr size_t kBufferBytes = size_t{1} << 18;
    require<CheckpointError>(count <= file_.size() - offset_,
                             "{} is truncated or damaged: its header runs past its {} bytes", name_,
                             file_.size());
    require<CheckpointError>(offset_ + count <= GgufFile::kMaxHeaderBytes,
                             "{} is damaged, or its header is over the limit of 100 MB", name_);
    if (offset_ + count > buffer_start_ + buffer_.size()) {
      buffer_start_ = offset_;
      buffer_ = file_.text(offset_, std::max<size_t>(count, kBufferBytes));
    }
    offset_ += count;
    return std::string_view(buffer_).substr(offset_ - count - buffer_start_, count);
  }

  template <class T>
  T read() {
    T value;
    const std::string_view stored = bytes(sizeof value);
    std::memcpy(&value, stored.data(), stored.size());
    return value;
  }

  std::string_view text() { return bytes(read<uint64_t>()); }

  double number(uint32_t type) {
    switch (type) {
      case kFlag:
      case kU8: return read<uint8_t>();
      case kI8: return read<int8_t>();
      case kU16: return read<uint16_t>();
      case kI16: return read<int16_t>();
      case kU32: return read<uint32_t>();
      case kI32: return read<int32_t>();
      case kF32: return read<float>();
      case kU64: return static_cast<double>(read<uint64_t>());
      case kI64: return static_cast<double>(read<int64_t>());
      case kF64: return read<double>();
      default:
        fail<CheckpointError>("{} is damaged: at byte {} it has a value of type {}", name_, offset_, type);
    }
  }

 private:
  const InputFile& file_;
  const std::string& name_;
  size_t offset_;
  size_t buffer_start_ = 0;
  std::string buffer_;
};

/// The path of part `number` of `count`, from that of any part.
std::filesystem::path path_of_part(const std::filesystem::path& path, int64_t number, int64_t count) {
  const std::string name = path.filename();
  const std::string ending = fmt::format("-{:05}-of-{:05}.gguf", number, count);
  require<CheckpointError>(name.size() >= ending.size() && name.ends_with(ending.substr(ending.find("-of-"))),
                           "{} is one of {} parts, so its name must end like {}", path.string(), count,
                           ending);
  return path.parent_path() / (name.substr(0, name.size() - ending.size()) + ending);
}

}  // namespace

/// The header of one part.
class GgufFile::Header {
 public:
  explicit Header(const std::filesystem::path& path)
      : name(path.string()), file(path), cursor_(file, name, 0) {
    require<CheckpointError>(file.text(0, 4) == "GGUF", "{} is neither a checkpoint's folder nor a GGUF file",
                             name);
    cursor_.bytes(4);
    const auto version = cursor_.read<uint32_t>();
    require<CheckpointError>(
        version == 2 || version == 3,
        "{} has GGUF version {}, and Tercel reads little-endian files of versions 2 and 3", name, version);
    const auto tensor_count = cursor_.read<uint64_t>();
    const auto key_count = cursor_.read<uint64_t>();
    require<CheckpointError>(tensor_count <= kMaxTensors && key_count <= kMaxKeys,
                             "{} claims {} tensors and {} keys, and the limits are {} and {}", name,
                             tensor_count, key_count, kMaxTensors, kMaxKeys);
    read_keys(key_count);
    for (uint64_t i = 0; i < tensor_count; ++i) read_tensor();
    place_tensors();
  }

  int64_t parts() const { return std::max<int64_t>(metadata["split"]["count"].integer(0, 4096, 1), 1); }
  int64_t part() const { return metadata["split"]["no"].integer(0, parts() - 1, 0) + 1; }

  std::string name;
  InputFile file;
  Settings metadata;
  std::map<std::string, List, std::less<>> lists;
  TensorMap tensors;

 private:
  static constexpr uint64_t kLongestShownList = 1024;
  static constexpr uint64_t kMostShownValues = 1 << 16;

  void read_keys(uint64_t count) {
    auto sections = nlohmann::json::object();
    for (uint64_t i = 0; i < count; ++i) {
      const std::string key(cursor_.text());
      const size_t dot = std::min(key.find('.'), key.size());
      nlohmann::json& value = sections[key.substr(0, dot)][key.substr(std::min(dot + 1, key.size()))];
      require<CheckpointError>(value.is_null(), "{} has the key {} twice", name, quote(key));
      const auto type = cursor_.read<uint32_t>();
      value = type == kList ? read_list(key) : read_value(key, type);
    }
    metadata = Settings::parse(sections.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace), name);
  }

  nlohmann::json read_value(const std::string& key, uint32_t type) {
    if (type == kText) return cursor_.text();
    const double value = cursor_.number(type);
    require<CheckpointError>(std::isfinite(value), "{}: {} is NaN or infinite", name, quote(key));
    if (type == kFlag) return value != 0;
    if (type == kF32 || type == kF64 || std::abs(value) > 0x1p53) return value;
    return static_cast<int64_t>(value);
  }

  nlohmann::json read_list(const std::string& key) {
    const auto type = cursor_.read<uint32_t>();
    const auto count = cursor_.read<uint64_t>();
    require<CheckpointError>(count <= Settings::kMaxValues, "{}: {} claims {} values, and the limit is {}",
                             name, quote(key), count, Settings::kMaxValues);
    lists[key] = {type, count, cursor_.offset()};
    // A vocabulary's scores may be infinite, and are never looked up as settings.
    if (type != kText && count <= kLongestShownList && shown_values_ <= kMostShownValues &&
        !key.starts_with("tokenizer.")) {
      shown_values_ += count;
      auto values = nlohmann::json::array();
      for (uint64_t i = 0; i < count; ++i) values.push_back(read_value(key, type));
      return values;
    }
    if (type == kText) {
      for (uint64_t i = 0; i < count; ++i) cursor_.text();
    } else if (count > 0) {
      const size_t start = cursor_.offset();
      cursor_.number(type);
      cursor_.bytes((count - 1) * (cursor_.offset() - start));
    }
    return fmt::format("a list of {} values", count);
  }

  /// Its offset counts from the start of the data, until `place_tensors`.
  void read_tensor() {
    constexpr uint64_t kLargest = uint64_t{1} << 48;
    const std::string tensor(cursor_.text());
    const auto rank = cursor_.read<uint32_t>();
    require<CheckpointError>(rank >= 1 && rank <= 4, "{} is damaged: the tensor {} has {} dimensions", name,
                             quote(tensor), rank);
    Shape shape(rank);
    double weights = 1;
    for (uint32_t i = rank; i-- > 0;) {
      shape[i] = static_cast<int64_t>(std::min(cursor_.read<uint64_t>(), kLargest));
      weights *= static_cast<double>(shape[i]);
    }
    const auto number = cursor_.read<uint32_t>();
    const auto offset = cursor_.read<uint64_t>();
    require<CheckpointError>(weights > 0 && weights < kLargest && offset < kLargest,
                             "{} is damaged: the tensor {} has an impossible shape or offset", name,
                             quote(tensor));

    const std::string_view type = number < std::size(kTensorTypes) ? kTensorTypes[number] : "";
    const BlockFormat format =
        format_named(tensor, type.empty() ? std::to_string(number) : std::string(type));
    require<CheckpointError>(shape.back() % format.weights == 0,
                             "{} is damaged: the tensor {} has rows of {}, which are not whole blocks of {}",
                             name, quote(tensor), shape.back(), type);
    const size_t size = static_cast<size_t>(weights) / format.weights * format.bytes;
    const bool is_new =
        tensors.emplace(tensor, StoredTensor{std::string(type), shape, file, offset, size}).second;
    require<CheckpointError>(is_new, "{} has the tensor {} twice", name, quote(tensor));
  }

  /// A plain number counts as a block of one.
  BlockFormat format_named(const std::string& tensor, const std::string& type) const {
    if (type == "F32") return {1, 4};
    if (type == "F16" || type == "BF16") return {1, 2};
    if (const auto known = block_type_named(type)) return format_of(*known);
    std::string readable = "F32, F16, BF16";
    for (const NamedBlockFormat& each : kBlockFormats) readable += fmt::format(", {}", each.name);
    fail<CheckpointError>(
        "{}: the tensor {} has type {}, and Tercel reads only {}. Choose another quantization", name,
        quote(tensor), type, readable);
  }

  void place_tensors() {
    const Settings stated = metadata["general"]["alignment"];
    const auto alignment = static_cast<size_t>(stated.integer(1, 1 << 30, 32));
    if (!std::has_single_bit(alignment)) stated.refuse("a power of two");
    std::vector<std::pair<size_t, size_t>> spans;
    for (auto& [tensor, stored] : tensors) {
      stored.offset += round_up(cursor_.offset(), alignment);
      spans.emplace_back(stored.offset, stored.size);
    }
    std::ranges::sort(spans);
    size_t end = 0;
    for (const auto& [offset, size] : spans) {
      require<CheckpointError>(offset >= end && offset % alignment == 0,
                               "{} is damaged: its tensors overlap or are misaligned at byte {}", name,
                               offset);
      end = offset + size;
    }
    require<CheckpointError>(end <= file.size(), "{} is truncated: it has {} bytes of {}", name, file.size(),
                             end);
  }

  Cursor cursor_;
  uint64_t shown_values_ = 0;
};

bool GgufFile::is_at(const std::filesystem::path& checkpoint) {
  std::error_code error;
  return std::filesystem::is_regular_file(checkpoint, error);
}

GgufFile::GgufFile(const std::filesystem::path& path) {
  std::optional<Header> first(path);
  const int64_t parts = first->parts();
  const auto open_part = [&](std::optional<Header>& header, int64_t number) {
    header.emplace(path_of_part(path, number, parts));
    require<CheckpointError>(header->parts() == parts && header->part() == number,
                             "{} says that it is part {} of {}", header->name, header->part(),
                             header->parts());
  };
  if (first->part() > 1) open_part(first, 1);
  name_ = first->name;
  file_ = first->file;
  metadata_ = first->metadata;
  lists_ = std::move(first->lists);
  tensors_ = std::move(first->tensors);
  for (int64_t number = 2; number <= parts; ++number) {
    std::optional<Header> later;
    open_part(later, number);
    tensors_.merge(later->tensors);
    if (!later->tensors.empty())
      fail<CheckpointError>("{} has the tensor {} in two parts", name_, quote(later->tensors.begin()->first));
  }
  const auto count = std::ssize(tensors_);
  section("split")["tensors.count"].integer(count, count, count);
}

const GgufFile::List* GgufFile::find_list(std::string_view key, bool of_strings) const {
  const auto found = lists_.find(key);
  if (found == lists_.end()) return nullptr;
  require<CheckpointError>((found->second.type == kText) == of_strings, "{}: {} is not a list of {}", name_,
                           key, of_strings ? "strings" : "numbers");
  return &found->second;
}

std::vector<std::string> GgufFile::strings(std::string_view key) const {
  const List* found = find_list(key, /*of_strings=*/true);
  if (!found) return {};
  Cursor cursor(*file_, name_, found->offset);
  std::vector<std::string> values(found->count);
  for (std::string& value : values) value = cursor.text();
  return values;
}

std::vector<double> GgufFile::numbers(std::string_view key) const {
  const List* found = find_list(key, /*of_strings=*/false);
  if (!found) return {};
  Cursor cursor(*file_, name_, found->offset);
  std::vector<double> values(found->count);
  for (double& value : values) value = cursor.number(found->type);
  return values;
}

}  // namespace tercel
