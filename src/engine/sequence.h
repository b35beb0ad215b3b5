#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "cache/sequence_cache.h"
#include "core/adapter_ops.h"
#include "core/model_ops.h"
#include "tercel/request.h"

namespace tercel {

/// The tokens whose logits a sequence's biases and penalties change.
class Adjustments {
 public:
  /// Adds the token if it is new, after all the others.
  AdjustedToken& operator[](int32_t token) { return tokens_[place_of(token)]; }

  /// Keeps a token from being chosen while the sequence is shorter than `length`.
  void ban_until(int32_t token, int32_t length) { bans_.push_back({place_of(token), length}); }

  /// Applies those bans to a copy of `all()`, for a sequence of this length.
  void apply_bans(std::span<AdjustedToken> copy, int32_t length) const {
    for (const Ban& ban : bans_) {
      if (length < ban.until) copy[ban.place].bias = -INFINITY;
    }
  }

  void see(int32_t token, int32_t generated) {
    int32_t& count = (*this)[token].generated;
    count = std::max(count, 0) + generated;
  }

  const std::vector<AdjustedToken>& all() const { return tokens_; }

 private:
  struct Ban {
    size_t place;
    int32_t until;
  };

  size_t place_of(int32_t token) {
    const auto [place, is_new] = places_.try_emplace(token, tokens_.size());
    if (is_new) tokens_.push_back({token, AdjustedToken::kUnseen});
    return place->second;
  }

  std::vector<AdjustedToken> tokens_;
  std::vector<Ban> bans_;
  std::unordered_map<int32_t, size_t> places_;
};

/// What was asked for. It does not change once the sequence is submitted.
struct SequenceRequest {
  RequestId id = 0;
  int32_t prompt_length = 0;
  int32_t max_length = 0;  ///< no token is sampled beyond this
  std::string salt;        ///< only sequences with the same salt share a cached prefix
  int32_t adapter = AdapterTile::kNoAdapter;
  Sampling sampling;
  uint64_t seed = 0;
  int32_t logprobs = -1;  ///< the alternatives to report, or -1 for no logprobs at all
  bool masked = false;    ///< each token is sampled with a mask of those that are allowed
  bool scoring = false;   ///< wants an output for every token of the prompt

  bool has_penalties() const {
    return sampling.repetition_penalty != 1 || sampling.frequency_penalty != 0 ||
           sampling.presence_penalty != 0;
  }
};

/// What keeps a sequence out of the steps. Only the engine writes this.
struct SequenceControls {
  bool paused = false;
  int32_t missed_steps = 0;  ///< those that sampled nothing for it, because its next mask was not ready

  /// A mask that just missed one step is likely to be in time for the next, so the sequence gets a second
  /// try.
  bool sits_out() const { return missed_steps >= 2; }
};

/// How far the sequence has been computed. Only the scheduler writes this.
struct SequenceProgress {
  int32_t computed = 0;       ///< the tokens in the KV cache, once the steps scheduled so far have run
  int32_t furthest = 0;       ///< the most that `computed` has ever been, which preemption does not reset
  int32_t cached_tokens = 0;  ///< those that the prefix cache saved it from ever computing
  SequenceCache cache;
};

/// What the steps have produced. Launching a step adds a placeholder for its token, and the `Job` fills that
/// in when the result arrives.
struct SequenceOutput {
  /// The prompt, and then the answer. A placeholder is negative, as in `Embed::tokens`.
  std::vector<int32_t> tokens;
  Adjustments adjustments;    ///< has the tokens that were seen only if there are penalties
  std::vector<float> logits;  ///< if not empty, receives the logits of every position
};

/// A request, as the scheduler and the step runner see it. Its work is the gap between the tokens that are
/// known and those that are computed: one token in decode, and more in prefill or after preemption.
struct Sequence {
  SequenceRequest request;
  SequenceControls controls;
  SequenceProgress progress;
  SequenceOutput output;

  int32_t length() const { return static_cast<int32_t>(output.tokens.size()); }
  /// The first position for which an output is still wanted.
  int32_t first_output() const {
    return request.scoring && progress.furthest < request.prompt_length ? progress.furthest : length() - 1;
  }
};

/// Some consecutive tokens of a sequence, computed in one step.
struct Piece {
  std::shared_ptr<Sequence> sequence;
  int32_t first = 0;
  int32_t count = 0;
  int32_t outputs = 0;   ///< so many of its last tokens get logits
  bool samples = false;  ///< it reaches the sequence's end, and its last output chooses the next token
  bool skipped = false;  ///< its mask came too late, so the token that it chooses is void

  int32_t end() const { return first + count; }
  bool needs_mask() const { return samples && sequence->request.masked; }
  /// A piece holds tokens of the prompt or generated ones, never both. Each token is thus always computed in
  /// the same `Phase`, also when it is recomputed.
  bool decodes() const { return first >= sequence->request.prompt_length; }
};

using Step = std::vector<Piece>;

}  // namespace tercel
