// What each op means. The descriptions are plain data, and every pointer in them, but for a `Weight`,
// is an address on the back end's device. Strides count elements.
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

/// output[i] = norm(input[rows[i]]), converted to the output's type.
struct Normalize {
  Matrix input;
  const int32_t* rows = nullptr;  ///< optional: without it, row i
  Norm norm;
  Matrix output;
};

enum class Activation : uint8_t { none, silu, gelu, gelu_tanh, relu };

/// output[i] = activation(weight * norm(input[rows[i]]) + bias)
struct Linear {
  Matrix input;
  const int32_t* rows = nullptr;  ///< optional: without it, row i
  Norm norm;
  const Weight* weight = nullptr;
  const float* bias = nullptr;  ///< optional
  Activation activation = Activation::none;
  bool gated = false;       ///< the product y has twice the output's width: output[j] = act(y[2j]) * y[2j+1]
  bool accumulate = false;  ///< add to the output, which is the residual stream
  Matrix output;
};

/// A tensor of heads. Each head's channels are contiguous, and `outer` steps over sequences or pages.
struct Heads {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t outer = 0;
  int64_t token = 0;
  int64_t head = 0;
};

struct HeadShape {
  int32_t query_heads = 0;
  int32_t kv_heads = 0;  ///< query head h reads KV head h / (query_heads / kv_heads)
  int32_t head_size = 0;
};

/// Rotates the first `size` channels of a head in pairs.
struct Rotary {
  const float* table = nullptr;  ///< [positions, size]: a position's cosines, then its sines
  int32_t size = 0;              ///< 0 for no rotation
  bool interleaved = false;      ///< pairs are (2i, 2i + 1), rather than (i, i + size / 2)
};

/// Norms and rotates each token's query heads in place, and writes its keys, treated likewise, and its
/// values to the cache. The key and value columns of `qkv` are unspecified afterwards.
struct RotaryAppend {
  Matrix qkv;  ///< a row holds the query heads, the key heads, then the value heads
  HeadShape shape;
  Norm query_norm;  ///< over one head
  Norm key_norm;
  Rotary rotary;
  const int32_t* positions = nullptr;
  const int32_t* slots = nullptr;  ///< page * page_size + place in the page; negative to store nothing
  int32_t page_size = 0;
  Heads keys;
  Heads values;
};

/// Which tokens belong to each sequence of a batch.
struct Extents {
  const int32_t* starts = nullptr;   ///< optional: without it, all start at token 0
  const int32_t* lengths = nullptr;  ///< optional: without it, all have `max_length`
  int32_t max_length = 0;
};

/// Token t of sequence b is in page table[b * stride + t / size]. A stride of 0, with `Extents::starts`,
/// makes the table one list of every sequence's pages.
struct Pages {
  const int32_t* table = nullptr;  ///< optional: without it, `Heads::outer` steps over sequences
  int64_t stride = 0;
  int32_t size = 0;  ///< a power of two
};

/// A query at position p sees the keys from p - left to p + right. A sequence's last query is at the
/// position of its last key.
struct Window {
  static constexpr int32_t kUnbounded = 1 << 30;

  int32_t left = kUnbounded;
  int32_t right = kUnbounded;
};

/// output = softmax(scale * Q K^T) V. A query that sees no key gets zeros. Slots past a sequence's length
/// may hold anything, NaN included.
struct Attention {
  static constexpr int32_t kMaxHeadSize = 256;

  int32_t batch = 0;
  HeadShape shape;
  Heads queries;
  Heads keys;
  Heads values;
  Heads output;
  Extents query_extents;  ///< of the output too
  Extents key_extents;    ///< of the values too
  Pages pages;
  Window window;
  float scale = 0;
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

/// A token that the penalties apply to.
struct SeenToken {
  int32_t token;
  int32_t generated;  ///< how often it was generated; 0 if it is only in the prompt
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
  int32_t logprobs = -1;            ///< how many alternatives to report; negative for no logprobs at all
  const uint32_t* mask = nullptr;   ///< optional: token t is allowed if bit t % 32 of word t / 32 is set
  const SeenToken* seen = nullptr;  ///< distinct tokens
  int32_t seen_count = 0;
  const Sampled* latest = nullptr;  ///< optional: one more generated token, which `seen` does not count yet
  Sampled* result = nullptr;        ///< null to skip the row
};

struct Sample {
  Matrix logits;  ///< float32
  const SampleRow* rows = nullptr;
};

/// output[i] = table[tokens[i]] + position_table[positions[i]]
struct Embed {
  const Weight* table = nullptr;    ///< dense
  const int32_t* tokens = nullptr;  ///< a negative t stands for sampled[~t].token
  const Sampled* sampled = nullptr;
  const Weight* position_table = nullptr;  ///< optional
  const int32_t* positions = nullptr;
  Matrix output;
};

}  // namespace tercel
