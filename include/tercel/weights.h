// The forms in which weights pass from checkpoints to back ends. All of them are in host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <variant>
#include <vector>

#include "tercel/dtype.h"

namespace tercel {

/// Which of a checkpoint's dense weights are rounded while it loads.
enum class Quantization : uint8_t {
  none,
  int4,     ///< the layers'
  int4_all  ///< a decoder's output layer's too
};

struct DenseMatrix {
  int64_t outputs = 0;
  int64_t inputs = 0;
  DType dtype = DType::float32;
  std::shared_ptr<const std::byte> values;  ///< [outputs, inputs]
};

/// The canonical int4 form: weight = (code - zero) * scale, with a zero and a scale for each group of
/// consecutive inputs of each output. The last group may be short.
struct Int4Matrix {
  static constexpr int kCodesPerWord = 8;

  int64_t outputs = 0;
  int64_t inputs = 0;
  int64_t group_size = 0;  ///< 32, 64, a multiple of 128, or at least `inputs`

  std::shared_ptr<const uint32_t> codes;  ///< [words(), outputs]; input k is nibble k % 8 of word k / 8
  std::vector<float> scales;              ///< [groups(), outputs]
  std::vector<uint8_t> zeros;             ///< [groups(), outputs]

  /// Optional, a permutation: input k multiplies column order[k] of the activations. It lets a layer whose
  /// groups are scattered (GPTQ's activation order) be stored with its groups together.
  std::vector<int32_t> order;

  int64_t words() const { return (inputs + kCodesPerWord - 1) / kCodesPerWord; }
  int64_t groups() const { return (inputs + group_size - 1) / group_size; }
};

using HostMatrix = std::variant<DenseMatrix, Int4Matrix>;

/// A matrix that a back end has packed for its own kernels. Only that back end can use it.
class Weight {
 public:
  Weight(int64_t outputs, int64_t inputs) : outputs_(outputs), inputs_(inputs) {}
  virtual ~Weight() = default;

  int64_t outputs() const { return outputs_; }
  int64_t inputs() const { return inputs_; }

 private:
  int64_t outputs_;
  int64_t inputs_;
};

}  // namespace tercel
