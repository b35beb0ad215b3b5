// What each op means. The descriptions are plain data, and every pointer in them, but for a `Weight`,
// is an address on the back end's device. Strides count elements. Nothing checks the indices that lie there,
// such as rows, tokens and positions, so they must be in range.
//
// A GPU may fetch the weight and bias of a `Norm`, and the bias of a `Linear`, while the op just ahead on the
// stream still runs. So that op must not write them.
#pragma once

#include <cstdint>

#include "tercel/dtype.h"

namespace tercel {

class Weight;
struct Sampled;

/// Packed activations: one row for each token.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;
};

/// y = x / sqrt(mean(x^2) + epsilon) * weight + bias. A layer norm first takes the mean from x.
struct Norm {
  enum class Kind : uint8_t { none, rms, layer };

  Kind kind = Kind::none;
  const float* weight = nullptr;
  const float* bias = nullptr;  ///< optional
  float epsilon = 0;
};

/// output[i] = norm(input[rows[i]]), converted to the output's type. Without `rows`, it can work in place.
struct Normalize {
  Matrix input;
  const int32_t* rows = nullptr;  ///< optional: without it, row i
  Norm norm;
  Matrix output;
  bool accumulate = false;  ///< add to the output, which must then be float32 and not the input
  float sum_scale = 1;      ///< multiplies the sum, if it accumulates
  /// A promise that lets a GPU start the next op sooner. That op reads this output, and the op ahead of this
  /// one writes nothing that it may fetch early: no weights, biases, extents or recurrent states.
  bool feeds_next = false;
};

enum class Activation : uint8_t { none, silu, gelu, gelu_tanh, relu, tanh, sigmoid };

/// Fixes the order of an op's sums, so that a row's result has the same bits whatever shares its batch. A GPU
/// has two such orders: one suits the many rows of a prefill, and the other the few of a decode step.
enum class Phase : uint8_t {
  any,  ///< whichever is faster for this batch
  prefill,
  decode
};

/// output[i] = activation(weight * norm(input[rows[i]]) + bias + addend[i])
struct Linear {
  Matrix input;
  const int32_t* rows = nullptr;  ///< optional: without it, row i
  Norm norm;
  const Weight* weight = nullptr;
  const float* bias = nullptr;  ///< optional
  Activation activation = Activation::none;
  bool gated = false;       ///< the product y has twice the output's width: output[j] = act(y[2j]) * y[2j+1]
  bool accumulate = false;  ///< add to the output; the addend may first be rounded to its type
  Matrix output;
  Phase phase = Phase::any;
  int64_t decode_rows = 0;  ///< so many rows come first, and are in `Phase::decode` whatever `phase` is
  Matrix addend;            ///< optional: as wide as the product

  // Hints, which change no result.
  const Weight* next_weight = nullptr;  ///< of the next GEMM, for a GPU to fetch ahead
  bool ends_block = false;              ///< it is the output projection of an attention block or an MLP
  /// It may run beside the op before it, and beside any that that one may: none writes what another uses.
  bool overlaps_previous = false;
};

/// output = activation(left + right + bias), value by value. An operand with a stride of 0 repeats its row,
/// and one with a single column repeats that. The output may be an operand that does neither.
struct Combine {
  Matrix left;
  Matrix right;                 ///< optional
  bool multiplies = false;      ///< left * right, rather than their sum
  const float* bias = nullptr;  ///< optional
  Activation activation = Activation::none;
  Matrix output;
  bool gated = false;  ///< the output is activation(left + bias) * right instead
};

/// A matrix of [outputs, inputs] in 4 bits, laid out as in an `Int4Matrix`, but on the device.
struct Int4Arrays {
  uint32_t* codes = nullptr;
  float* scales = nullptr;
  uint8_t* zeros = nullptr;
  int64_t group_size = 0;  ///< a multiple of 8, or at least the inputs
};

/// Rounds each weight to the nearest of its group's 16 levels, as GPTQ's files expect them. Each scale is a
/// float16 value, which is not finite if a weight of its group is not, or is too large.
struct Quantize {
  Matrix weights;  ///< a row for each output
  /// The levels span plus and minus the largest magnitude, with a zero of 8. Otherwise they span the weights
  /// and 0.
  bool symmetric = false;
  Int4Arrays quantized;
};

/// weight = (code - zero) * scale
struct Dequantize {
  Int4Arrays quantized;
  Matrix weights;
};

/// output[i] = norm(scale * table[tokens[i]] + position_table[positions[i]] + type_table[types[i]])
struct Embed {
  const Weight* table = nullptr;    ///< dense, or of GGUF's blocks
  const int32_t* tokens = nullptr;  ///< a negative t stands for sampled[~t].token
  const Sampled* sampled = nullptr;
  const Weight* position_table = nullptr;  ///< optional
  const int32_t* positions = nullptr;
  const Weight* type_table = nullptr;  ///< optional
  const int32_t* types = nullptr;
  Norm norm;
  Matrix output;
  float scale = 1;
};

}  // namespace tercel
