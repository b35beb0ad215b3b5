#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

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

/// A request, as the scheduler and the step runner see it. Its work is the gap between the tokens that are
/// known and those that are computed. Prompts, their chunks and recomputing are all just wider gaps.
struct Sequence {
  RequestId id = 0;
  std::vector<int32_t> tokens;  ///< one that is still being sampled is negative, as in `Embed::tokens`
  int32_t prompt_length = 0;
  int32_t max_length = 0;  ///< no token is sampled beyond this
  int32_t computed = 0;    ///< how many are in the cache, once the steps scheduled so far have run
  int32_t furthest = 0;    ///< the most that `computed` has ever been
  bool paused = false;

  std::vector<int32_t> pages;
  int32_t shared_pages = 0;   ///< so many of the first are in the prefix cache
  int32_t cached_tokens = 0;  ///< that it never had to compute
  std::string salt;

  Sampling sampling;
  uint64_t seed = 0;
  int32_t logprobs = -1;
  Adjustments adjustments;  ///< has the tokens that were seen only if there are penalties
  bool masked = false;
  std::vector<uint32_t> mask;  ///< for the next token; empty until it is given

  bool scoring = false;       ///< wants an output for every token of the prompt
  std::vector<float> logits;  ///< if not empty, where their logits go

  int32_t length() const { return static_cast<int32_t>(tokens.size()); }
  /// The first position for which an output is still wanted.
  int32_t first_output() const { return scoring && furthest < prompt_length ? furthest : length() - 1; }
  bool has_penalties() const {
    return sampling.repetition_penalty != 1 || sampling.frequency_penalty != 0 ||
           sampling.presence_penalty != 0;
  }
};

/// Some consecutive tokens of a sequence, computed in one step.
struct Piece {
  std::shared_ptr<Sequence> sequence;
  int32_t first = 0;
  int32_t count = 0;
  int32_t outputs = 0;   ///< so many of its last tokens get logits
  bool samples = false;  ///< it reaches the sequence's end, and its last output chooses the next token

  int32_t end() const { return first + count; }
};

using Step = std::vector<Piece>;

}  // namespace tercel
