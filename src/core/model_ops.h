// The ops that end a forward pass, which only Tercel's own models queue. The rules of ops.h apply.
#pragma once

#include <cstdint>

#include "tercel/ops.h"
#include "tercel/request.h"

namespace tercel {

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
