#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "tercel/request.h"

namespace tercel {

/// The distinct tokens of a sequence, for its penalties.
class SeenTokens {
 public:
  void add(int32_t token, int32_t generated) {
    const auto [place, is_new] = places_.try_emplace(token, tokens_.size());
    if (is_new) tokens_.push_back({token, 0});
    tokens_[place->second].generated += generated;
  }

  const std::vector<SeenToken>& all() const { return tokens_; }

 private:
  std::vector<SeenToken> tokens_;
  std::unordered_map<int32_t, size_t> places_;
};

/// A request, as the scheduler and the step runner see it. Its work is the gap between the tokens that are
/// known and those that are computed. Prompts, their chunks and recomputing are all just wider gaps.
struct Sequence {
  RequestId id = 0;
  std::vector<int32_t> tokens;  ///< one that is still being sampled is negative, as in `Embed::tokens`
  int32_t computed = 0;         ///< how many are in the cache, once the steps scheduled so far have run
  int32_t max_length = 0;       ///< no token is sampled beyond this
  std::vector<int32_t> pages;

  Sampling sampling;
  uint64_t seed = 0;
  int32_t logprobs = -1;
  SeenTokens seen;  ///< kept only if there are penalties
  bool masked = false;
  std::vector<uint32_t> mask;  ///< for the next token; empty until it is given

  bool scoring = false;  ///< wants the logits of every token, and samples none
  std::vector<float> logits;

  int32_t length() const { return static_cast<int32_t>(tokens.size()); }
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
  bool samples = false;  ///< it reaches the sequence's end, and chooses the next token

  int32_t end() const { return first + count; }
  int32_t outputs() const { return sequence->scoring ? count : static_cast<int32_t>(samples); }
};

using Step = std::vector<Piece>;

}  // namespace tercel
