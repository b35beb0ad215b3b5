#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "checkpoint/settings.h"
#include "tercel/weights.h"

namespace tercel {

/// The tensors of a checkpoint, whole or in shards. Each read checks the type and the shape.
class Tensors {
 public:
  /// `file` may name the safetensors file or the index to read, in place of the usual ones.
  explicit Tensors(const std::filesystem::path& folder, const Settings& file = {});
  /// `source` names them in messages.
  Tensors(std::string source, TensorMap tensors) : source_(std::move(source)), tensors_(std::move(tensors)) {}

  const std::string& source() const { return source_; }
  const TensorMap& all() const { return tensors_; }
  bool has(std::string_view name) const { return tensors_.contains(name); }
  bool has_names_from(std::string_view start) const {
    const auto found = tensors_.lower_bound(start);
    return found != tensors_.end() && found->first.starts_with(start);
  }
  const StoredTensor& at(std::string_view name) const;
  const StoredTensor& at(std::string_view name, const Shape& shape) const;

  DenseMatrix matrix(std::string_view name, int64_t rows, int64_t columns) const;
  /// Likewise, or else in GGUF's blocks.
  HostMatrix matrix_or_blocks(std::string_view name, int64_t rows, int64_t columns) const;
  /// Reads only row `index` of a dense matrix from its file.
  DenseMatrix row(std::string_view name, int64_t rows, int64_t columns, int64_t index) const;
  std::vector<float> floats(std::string_view name, const Shape& shape) const;
  std::shared_ptr<const uint32_t> words(std::string_view name, const Shape& shape) const;

  /// Whether two tensors have the same type, shape and bytes.
  bool are_equal(std::string_view one, std::string_view other) const;
  /// Refuses the first tensor that the model does not use, unless it is a bias or zero point that is all
  /// zeros.
  void refuse_unused(const std::function<bool(const std::string&)>& is_accounted_for) const;

 private:
  std::string source_;
  TensorMap tensors_;
};

}  // namespace tercel
