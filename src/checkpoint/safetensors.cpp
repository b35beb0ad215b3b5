#include "checkpoint/safetensors.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "checkpoint/settings.h"
#include "core/arithmetic.h"
#include "core/check.h"
#include "core/host.h"

namespace tercel {
namespace {

constexpr int64_t kLargest = int64_t{1} << 48;
constexpr size_t kLengthBytes = sizeof(uint64_t);

/// Returns 0 for an unknown type, since such a tensor is an error only if the model reads it.
size_t element_bytes(std::string_view type) {
  static constexpr std::pair<std::string_view, size_t> kSizes[] = {
      {"F64", 8},  {"I64", 8},     {"U64", 8},     {"F32", 4},    {"I32", 4}, {"U32", 4},
      {"F16", 2},  {"BF16", 2},    {"I16", 2},     {"U16", 2},    {"I8", 1},  {"U8", 1},
      {"BOOL", 1}, {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1}};
  const auto* found = std::ranges::find_if(kSizes, [&](const auto& entry) { return entry.first == type; });
  return found == std::end(kSizes) ? 0 : found->second;
}

/// Computes in floating point, so that a damaged file's shape cannot overflow to a small size.
double bytes_of(std::string_view type, const Shape& shape) {
  auto bytes = static_cast<double>(element_bytes(type));
  for (const int64_t length : shape) bytes *= static_cast<double>(length);
  return bytes;
}

StoredTensor read_entry(const Settings& entry, const InputFile& file, size_t data_start) {
  StoredTensor tensor{.type = entry["dtype"].text(), .file = file};
  for (const Settings& length : entry["shape"].items()) tensor.shape.push_back(length.integer(0, kLargest));
  const auto offsets = entry["data_offsets"].items();
  if (offsets.size() != 2) entry["data_offsets"].refuse("a start and an end");
  const int64_t begin = offsets[0].integer(0, kLargest);
  tensor.offset = data_start + begin;
  tensor.size = offsets[1].integer(begin, kLargest) - begin;
  if (element_bytes(tensor.type) != 0 &&
      bytes_of(tensor.type, tensor.shape) != static_cast<double>(tensor.size)) {
    entry["shape"].refuse(fmt::format("a shape of {} bytes", tensor.size));
  }
  return tensor;
}

/// The tensors must cover the data exactly. That also catches a name that is used twice.
void check_coverage(const TensorMap& tensors, size_t data_start, size_t file_size, const std::string& path) {
  std::vector<std::pair<size_t, size_t>> spans;
  for (const auto& [name, tensor] : tensors) spans.emplace_back(tensor.offset, tensor.size);
  std::ranges::sort(spans);
  size_t end = data_start;
  for (const auto& [offset, size] : spans) {
    require<CheckpointError>(offset == end, "{} is damaged: its tensors overlap or leave a gap at byte {}",
                             path, end);
    end += size;
  }
  require<CheckpointError>(end <= file_size, "{} is truncated: it has {} bytes of {}", path, file_size, end);
  require<CheckpointError>(end == file_size, "{} is damaged: {} bytes follow its last tensor", path,
                           file_size - end);
}

}  // namespace

TensorMap read_safetensors(const std::filesystem::path& path) {
  const InputFile file(path);
  require<CheckpointError>(file.size() >= kLengthBytes, "{} is truncated: it has {} bytes", path.string(),
                           file.size());
  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, file.text(0, kLengthBytes).data(), kLengthBytes);
  require<CheckpointError>(
      header_bytes <= file.size() - kLengthBytes,
      "{} is truncated or is not safetensors: it has {} bytes, and claims a header of {}", path.string(),
      file.size(), header_bytes);

  const Settings header =
      Settings::parse(file.text(kLengthBytes, std::min<size_t>(header_bytes, Settings::kMaxBytes + 1)),
                      "the header of " + path.string());
  TensorMap tensors;
  for (const auto& [name, entry] : header.members()) {
    if (name != "__metadata__") tensors.emplace(name, read_entry(entry, file, kLengthBytes + header_bytes));
  }
  check_coverage(tensors, kLengthBytes + header_bytes, file.size(), path.string());
  return tensors;
}

void write_safetensors(const std::filesystem::path& path, std::span<const TensorToWrite> tensors) {
  nlohmann::json entries = {{"__metadata__", {{"format", "pt"}}}};
  size_t end = 0;
  size_t largest = 0;
  for (const TensorToWrite& tensor : tensors) {
    require<CheckpointError>(element_bytes(tensor.type) != 0,
                             "cannot copy the tensor {}, whose type {} is unknown", quote(tensor.name),
                             quote(tensor.type));
    const auto size = static_cast<size_t>(bytes_of(tensor.type, tensor.shape));
    entries[tensor.name] = {
        {"dtype", tensor.type}, {"shape", tensor.shape}, {"data_offsets", {end, end + size}}};
    end += size;
    largest = std::max(largest, size);
  }
  std::string header = entries.dump();
  header.resize(round_up(header.size(), kLengthBytes), ' ');
  const uint64_t header_bytes = header.size();

  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&header_bytes), kLengthBytes) << header;
  const Buffer buffer = allocate_host(largest);
  for (size_t i = 0; i < tensors.size() && file; ++i) {
    const auto bytes = buffer.bytes().first(static_cast<size_t>(bytes_of(tensors[i].type, tensors[i].shape)));
    tensors[i].fill(bytes);
    file.write(buffer.data<char>(), std::ssize(bytes));
  }
  file.close();
  if (!file) fail<CheckpointError>("cannot write {}: {}", path.string(), std::strerror(errno));
}

}  // namespace tercel
