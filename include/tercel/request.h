// What goes into the engine, and what comes out.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tercel/ops.h"

namespace tercel {

using RequestId = uint64_t;

struct Request {
  static constexpr size_t kMaxStops = 64;
  static constexpr size_t kMaxStopBytes = 1024;

  std::vector<int32_t> prompt;
  Sampling sampling;
  std::optional<uint64_t> seed;       ///< without it, a random one
  std::optional<int32_t> max_tokens;  ///< without it, until the context is full
  std::vector<std::string> stop;      ///< the text ends before the first of these
  bool ignore_eos = false;            ///< carry on past the model's end tokens
  std::optional<int32_t> logprobs;    ///< report logprobs, with this many alternatives for each token
  bool masked = false;                ///< each token waits for a mask from `Engine::set_mask`
};

enum class FinishReason : uint8_t {
  none,    ///< there is more to come
  stop,    ///< an end token or a stop string
  length,  ///< `max_tokens`, or a full context
  cancelled,
  error,
};

struct TokenLogprobs {
  float logprob = 0;
  std::vector<std::pair<int32_t, float>> top;  ///< tokens and their logprobs, the likeliest first
};

/// An answer, or the next piece of one.
struct Output {
  RequestId id = 0;
  std::vector<int32_t> token_ids;       ///< with the end token, if one came
  std::string text;                     ///< whole UTF-8 characters; empty if the model has no tokenizer.json
  std::vector<TokenLogprobs> logprobs;  ///< one for each token, if asked for
  FinishReason finish_reason = FinishReason::none;
  std::string error;

  /// Adds the piece that follows this one.
  void append(const Output& piece);
};

/// Receives a request's pieces in order, on the engine's thread. The last has a finish reason.
/// It must be quick, and may call the engine's `submit`, `cancel` and `set_mask`.
using Listener = std::function<void(const Output& piece)>;

}  // namespace tercel
