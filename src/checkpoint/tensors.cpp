#include "checkpoint/tensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/blocks.h"
#include "core/check.h"
#include "core/float16.h"

namespace tercel {
namespace {

namespace fs = std::filesystem;

std::set<std::string> files_ending(const fs::path& folder, std::string_view ending) {
  std::set<std::string> names;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (name.ends_with(ending) && !name.starts_with('.')) names.insert(name);
  }
  return names;
}

std::string file_name(const Settings& file) {
  std::string name = file.text();
  if (name.find_first_of(std::string_view("/\n\0", 3)) != std::string::npos)
    file.refuse("a file in the same folder");
  return name;
}

std::set<std::string> shards_in(const Settings& index) {
  std::set<std::string> files;
  for (const auto& [tensor, file] : index["weight_map"].members()) files.insert(file_name(file));
  return files;
}

std::set<std::string> named_files(const fs::path& folder, const Settings& file) {
  const std::string name = file_name(file);
  if (files_ending(folder, ".safetensors").contains(name)) return {name};
  if (!files_ending(folder, ".safetensors.index.json").contains(name))
    file.refuse("a safetensors file or index that the folder has");
  return shards_in(Settings::read(folder / name));
}

std::set<std::string> usual_files(const fs::path& folder) {
  auto files = files_ending(folder, ".safetensors");
  files.erase("adapter_model.safetensors");
  if (files.contains("model.safetensors")) return {"model.safetensors"};
  if (const Settings index = Settings::read_if_present(folder / "model.safetensors.index.json"))
    return shards_in(index);

  require<CheckpointError>(!files.empty() || files_ending(folder, ".bin").empty(),
                           "{} has only pickled .bin weights, which Tercel never loads: save the model again "
                           "with transformers' save_pretrained, which writes safetensors",
                           folder.string());
  require<CheckpointError>(!files.empty(), "{} has no .safetensors file", folder.string());
  require<CheckpointError>(files.size() == 1,
                           "{} has {} .safetensors files and no model.safetensors.index.json",
                           folder.string(), files.size());
  return files;
}

DType float_type(const StoredTensor& tensor, std::string_view name) {
  if (tensor.type == "F32") return DType::float32;
  if (tensor.type == "F16") return DType::float16;
  if (tensor.type == "BF16") return DType::bfloat16;
  fail<CheckpointError>("the tensor {} has type {}, expected F32, F16 or BF16", name, quote(tensor.type));
}

/// AutoGPTQ gave every layer a bias, and compressed-tensors gave symmetric layers a zero point.
bool adds_zeros(std::string_view name, const StoredTensor& tensor) {
  if (!name.ends_with(".bias") && !name.ends_with(".weight_zero_point")) return false;
  const auto bytes = tensor.bytes();
  return std::all_of(bytes.get(), bytes.get() + tensor.size, [](std::byte b) { return b == std::byte{0}; });
}

}  // namespace

Tensors::Tensors(const fs::path& folder, const Settings& file) : source_(folder) {
  for (const std::string& name : file ? named_files(folder, file) : usual_files(folder)) {
    TensorMap shard = read_safetensors(folder / name);
    tensors_.merge(shard);
    if (!shard.empty())
      fail<CheckpointError>("{} has the tensor {} in two files", source_, quote(shard.begin()->first));
  }
}

const StoredTensor& Tensors::at(std::string_view name) const {
  const auto found = tensors_.find(name);
  require<CheckpointError>(found != tensors_.end(), "the tensor {} is missing from {}", name, source_);
  return found->second;
}

const StoredTensor& Tensors::at(std::string_view name, const Shape& shape) const {
  const StoredTensor& tensor = at(name);
  require<CheckpointError>(tensor.shape == shape, "the tensor {} has shape {}, and the config implies {}",
                           name, tensor.shape, shape);
  return tensor;
}

DenseMatrix Tensors::matrix(std::string_view name, int64_t rows, int64_t columns) const {
  const StoredTensor& tensor = at(name, {rows, columns});
  return {rows, columns, float_type(tensor, name), tensor.bytes()};
}

HostMatrix Tensors::matrix_or_blocks(std::string_view name, int64_t rows, int64_t columns) const {
  const StoredTensor& tensor = at(name, {rows, columns});
  if (const auto type = block_type_named(tensor.type))
    return BlockMatrix{rows, columns, *type, tensor.bytes()};
  return matrix(name, rows, columns);
}

DenseMatrix Tensors::row(std::string_view name, int64_t rows, int64_t columns, int64_t index) const {
  const StoredTensor& tensor = at(name, {rows, columns});
  const DType dtype = float_type(tensor, name);
  const size_t bytes = columns * size_of(dtype);
  return {1, columns, dtype, tensor.file.read(tensor.offset + index * bytes, bytes)};
}

std::vector<float> Tensors::floats(std::string_view name, const Shape& shape) const {
  const StoredTensor& tensor = at(name, shape);
  const DType dtype = float_type(tensor, name);
  std::vector<float> values(tensor.size / size_of(dtype));
  widen(tensor.bytes().get(), dtype, 0, std::ssize(values), values.data());
  return values;
}

std::shared_ptr<const uint32_t> Tensors::words(std::string_view name, const Shape& shape) const {
  const StoredTensor& tensor = at(name, shape);
  require<CheckpointError>(tensor.type == "I32", "the tensor {} has type {}, expected I32", name,
                           quote(tensor.type));
  return std::reinterpret_pointer_cast<const uint32_t>(tensor.bytes());
}

bool Tensors::are_equal(std::string_view one, std::string_view other) const {
  const StoredTensor& a = at(one);
  const StoredTensor& b = at(other);
  if (a.type != b.type || a.shape != b.shape || a.size != b.size) return false;
  constexpr size_t kChunkBytes = size_t{1} << 16;  // small enough to stay in the cache
  for (size_t done = 0; done < a.size; done += kChunkBytes) {
    const size_t bytes = std::min(kChunkBytes, a.size - done);
    if (a.file.text(a.offset + done, bytes) != b.file.text(b.offset + done, bytes)) return false;
  }
  return true;
}

void Tensors::refuse_unused(const std::function<bool(const std::string&)>& is_accounted_for) const {
  for (const auto& [name, tensor] : tensors_) {
    require<CheckpointError>(is_accounted_for(name) || adds_zeros(name, tensor),
                             "{} has the tensor {}, for which the model that its config describes has no use",
                             source_, quote(name));
  }
}

}  // namespace tercel
