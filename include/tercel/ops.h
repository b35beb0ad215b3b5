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
};

enum class Activation : uint8_t { none, silu, gelu, gelu_tanh, relu, tanh, sigmoid };

/// output[i] = activation(weight * norm(input[rows[i]]) + bias)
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
  const Weight* next_weight = nullptr;  ///< optional: of the next product, for a GPU to fetch ahead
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

/// What the sampler chose for one row. Logprobs are those of the logits as the model gave them.
struct Sampled {
  static constexpr int32_t kMaxAlternatives = 20;
  static constexpr int32_t kNoToken = -1;  ///< the logits held NaN or infinity, or the mask allowed nothing

  int32_t token;
  float logprob;
  int32_t top_tokens[kMaxAlternatives];
  float top_logprobs[kMaxAlternatives];
};

/// A token whose logit is changed: first by a bias, and then by the penalties if it has been seen.
struct AdjustedToken {
  static constexpr int32_t kUnseen = -1;

  int32_t token;
  int32_t generated;  ///< how often it was generated; 0 if it is only in the prompt; or `kUnseen`
  float bias = 0;
};

/// How to choose a token, in the order in which the settings apply.
struct Sampling {
  static constexpr float kGreedyBelow = 1e-5F;

  float repetition_penalty = 1;  ///< divides the logit of a token in the prompt or the output
  float frequency_penalty = 0;   ///< is subtracted for each time that a token was generated
  float presence_penalty = 0;    ///< is subtracted once if it was generated
  float temperature = 1;         ///< 0 takes the most likely token
  int32_t top_k = 0;             ///< 0 keeps all; ties with the last stay
  float top_p = 1;               ///< keeps a token while the likelier ones sum to less than this
  float min_p = 0;               ///< keeps tokens at least this share as likely as the best
};

struct SampleRow {
  Sampling sampling;
  uint64_t seed = 0;  ///< the draw depends on the seed and the position, and on nothing else
  int32_t position = 0;
  int32_t logprobs = -1;           ///< alternatives to report, up to 20; negative for no logprobs at all
  const uint32_t* mask = nullptr;  ///< optional: token t is allowed if bit t % 32 of word t / 32 is set
  const AdjustedToken* adjusted = nullptr;  ///< distinct tokens
  int32_t adjusted_count = 0;
  const Sampled* latest = nullptr;    ///< optional: a generated token that `adjusted` does not count yet
  Sampled* result = nullptr;          ///< null to skip the row
  int32_t given = Sampled::kNoToken;  ///< optional: report on this token, rather than choose one
};

struct Sample {
  Matrix logits;  ///< float32
  const SampleRow* rows = nullptr;
};

/// output[i] = norm(scale * table[tokens[i]] + position_table[positions[i]] + type_table[types[i]])
struct Embed {
  const Weight* table = nullptr;    ///< dense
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

enum class Pooling : uint8_t {
  first,
  last,
  max,
  mean,
  sum_over_root,  ///< the sum, over the square root of the length
  weighted_mean   ///< a sequence's rows count once, twice, and so on
};

/// output[i] stands for the input's rows from starts[i] up to starts[i + 1]. If there are none, it is zeros.
struct Pool {
  Matrix input;
  const int32_t* starts = nullptr;
  Pooling pooling = Pooling::mean;
  Matrix output;
};

}  // namespace tercel
