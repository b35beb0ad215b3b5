#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "tercel/weights.h"

namespace tercel {

/// The tensors of a checkpoint's folder, whole or in shards. Each read checks the type and the shape.
class Tensors {
 public:
  explicit Tensors(const std::filesystem::path& folder);

  const TensorMap& all() const { return tensors_; }
  bool has(std::string_view name) const { return tensors_.contains(name); }
  const StoredTensor& at(std::string_view name) const;

  DenseMatrix matrix(std::string_view name, int64_t rows, int64_t columns) const;
  std::vector<float> floats(std::string_view name, const Shape& shape) const;
  std::shared_ptr<const uint32_t> words(std::string_view name, const Shape& shape) const;

 private:
  const StoredTensor& at(std::string_view name, const Shape& shape) const;

  std::string folder_;
  TensorMap tensors_;
};

}  // namespace tercel
