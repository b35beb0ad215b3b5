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
  int4,      ///< the layers'
  int4_all,  ///< a decoder's output layer's too
  fp8        ///< the layers', with a scale for each output
};

struct DenseMatrix {
  int64_t outputs = 0;
  int64_t inputs = 0;
  DType dtype = DType::float32;
  std::shared_ptr<const std::byte> values;  ///< [outputs, inputs]
};

/// What a quantized weight's codes are.
enum class CodeType : uint8_t {
  int4,  ///< unsigned
  int8,  ///< unsigned
  fp8,   ///< E4M3, with no infinity. No code may be NaN
  fp4    ///< E2M1
};

constexpr int code_bits(CodeType code_type) {
  return code_type == CodeType::int4 || code_type == CodeType::fp4 ? 4 : 8;
}
constexpr bool is_integer(CodeType code_type) {
  return code_type == CodeType::int4 || code_type == CodeType::int8;
}

/// How a prefill rounds a product's inputs to FP8, on a device that `has_fp8`. The weights must be FP8 or
/// int4, with a scale for each output or for a multiple of `kGroup` inputs.
struct InputRounding {
  static constexpr int kGroup = 128;

  /// A scale that is not fixed makes the largest magnitude 448, among a token's inputs or a group of them.
  enum class Scale : uint8_t { none, fixed, token, group };

  Scale scale = Scale::none;
  float fixed = 1;
};

/// The form of quantized weights from safetensors: weight = (code - zero) * scale, with a scale for each
/// group of consecutive inputs of each output. The last group may be short. Only integers have zeros.
struct QuantizedMatrix {
  static constexpr int kCodesPerWord = 8;  ///< of 4 bits

  int64_t outputs = 0;
  int64_t inputs = 0;
  int64_t group_size = 0;  ///< 32, 64, a multiple of 128, or at least `inputs`; for FP4, also 16

  std::shared_ptr<const uint32_t> codes;  ///< [words(), outputs]; inputs fill each word from its lowest bits
  std::vector<float> scales;              ///< [groups(), outputs]
  std::vector<uint8_t> zeros;             ///< [groups(), outputs], or empty

  /// Optional, a permutation: input k multiplies column order[k] of the activations. It lets a layer whose
  /// groups are scattered (GPTQ's activation order) be stored with its groups together.
  std::vector<int32_t> order;
  CodeType code_type = CodeType::int4;
  InputRounding rounding;

  int64_t words() const { return (inputs * code_bits(code_type) + 31) / 32; }
  int64_t groups() const { return (inputs + group_size - 1) / group_size; }
};

/// One that keeps the default code type.
using Int4Matrix = QuantizedMatrix;

/// The quantized types of GGUF files, by ggml's names.
enum class BlockType : uint8_t {
  q4_0,
  q4_1,
  q5_0,
  q5_1,
  q8_0,
  q2_k,
  q3_k,
  q4_k,
  q5_k,
  q6_k,
  iq4_nl,
  iq4_xs,
  mxfp4
};

/// Weights as a GGUF file stores them. A block holds the codes and the scales of 32 or 256 consecutive inputs
/// of one output, and each row is a whole number of blocks.
struct BlockMatrix {
  int64_t outputs = 0;
  int64_t inputs = 0;
  BlockType type = BlockType::q4_0;
  std::shared_ptr<const std::byte> blocks;  ///< [outputs, blocks in a row]
};

using HostMatrix = std::variant<DenseMatrix, QuantizedMatrix, BlockMatrix>;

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
