#include "engine/job.h"

#include <algorithm>
#include <random>

#include "core/check.h"

namespace tercel {
namespace {

void check(const Sampling& sampling) {
  const auto check_range = [](const char* name, float value, float least, float most) {
    require(value >= least && value <= most, "{} is {}, expected {} to {}", name, value, least, most);
  };
  check_range("temperature", sampling.temperature, 0, 100);
  check_range("top_p", sampling.top_p, 0, 1);
  check_range("min_p", sampling.min_p, 0, 1);
  check_range("repetition_penalty", sampling.repetition_penalty, 0.01F, 100);
  check_range("frequency_penalty", sampling.frequency_penalty, -2, 2);
  check_range("presence_penalty", sampling.presence_penalty, -2, 2);
  require(sampling.top_k >= 0, "top_k is {}, expected 0 (for all tokens) or more", sampling.top_k);
}

const Request& checked(const Request& request, const ModelInfo& model, const Vocabulary& vocabulary,
                       int32_t spare_positions) {
  require(!request.prompt.empty(), "the prompt is empty");
  require(std::ssize(request.prompt) + spare_positions <= model.max_context,
          "the prompt has {} tokens, too many for the context of {}", request.prompt.size(),
          model.max_context);
  for (const int32_t token : request.prompt) {
    require(token >= 0 && token < model.vocabulary, "the prompt has the token {}, expected 0 to {}", token,
            model.vocabulary - 1);
  }
  check(request.sampling);
  require(request.max_tokens.value_or(1) >= 1, "max_tokens is {}, expected 1 or more",
          request.max_tokens.value_or(1));
  const int32_t logprobs = request.logprobs.value_or(0);
  require(logprobs >= 0 && logprobs <= Sampled::kMaxAlternatives, "logprobs is {}, expected 0 to {}",
          logprobs, Sampled::kMaxAlternatives);
  require(request.stop.empty() || !vocabulary.pieces.empty(),
          "stop strings need a tokenizer.json in the checkpoint");
  require(request.stop.size() <= Request::kMaxStops, "there are {} stop strings, and the limit is {}",
          request.stop.size(), Request::kMaxStops);
  for (const std::string& stop : request.stop) {
    require(!stop.empty() && stop.size() <= Request::kMaxStopBytes,
            "a stop string has {} bytes, expected 1 to {}", stop.size(), Request::kMaxStopBytes);
  }
  return request;
}

uint64_t random_seed() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

TokenLogprobs logprobs_of(const Sampled& sampled, int32_t alternatives) {
  TokenLogprobs logprobs{sampled.logprob};
  for (int32_t i = 0; i < alternatives && sampled.top_tokens[i] != Sampled::kNoToken; ++i) {
    logprobs.top.emplace_back(sampled.top_tokens[i], sampled.top_logprobs[i]);
  }
  return logprobs;
}

}  // namespace

void Output::append(const Output& piece) {
  id = piece.id;
  token_ids.insert(token_ids.end(), piece.token_ids.begin(), piece.token_ids.end());
  text += piece.text;
  logprobs.insert(logprobs.end(), piece.logprobs.begin(), piece.logprobs.end());
  finish_reason = piece.finish_reason;
  error = piece.error;
}

Job::Job(const Request& request, const ModelInfo& model, const Vocabulary& vocabulary,
         int32_t spare_positions)
    : sequence_(std::make_shared<Sequence>(
          Sequence{.tokens = checked(request, model, vocabulary, spare_positions).prompt})),
      detokenizer_(vocabulary, request.prompt, request.stop) {}

Job::Job(const Request& request, const ModelInfo& model, const Vocabulary& vocabulary)
    : Job(request, model, vocabulary, 1) {
  Sequence& sequence = *sequence_;
  const int32_t room = model.max_context - sequence.length();
  sequence.max_length = sequence.length() + std::min(request.max_tokens.value_or(room), room);
  sequence.sampling = request.sampling;
  sequence.seed = request.seed ? *request.seed : random_seed();
  sequence.logprobs = request.logprobs.value_or(-1);
  sequence.masked = request.masked;
  if (sequence.has_penalties()) {
    for (const int32_t token : sequence.tokens) sequence.seen.add(token, 0);
  }
  if (!request.ignore_eos) end_tokens_ = model.end_tokens;
}

Job Job::scoring(std::span<const int32_t> tokens, const ModelInfo& model, const Vocabulary& vocabulary) {
  Job job({.prompt = {tokens.begin(), tokens.end()}}, model, vocabulary, 0);
  job.sequence_->scoring = true;
  job.sequence_->logits.resize(tokens.size() * model.vocabulary);
  return job;
}

Output Job::accept(int32_t position, const Sampled& sampled) {
  Sequence& sequence = *sequence_;
  if (sampled.token == Sampled::kNoToken) {
    return end(FinishReason::error,
               fmt::format("{}the logits are NaN or infinite: the weights are damaged, or the model "
                           "overflows its dtype",
                           sequence.masked ? "the mask allows no token, or " : ""));
  }
  sequence.tokens[position] = sampled.token;
  if (sequence.has_penalties()) sequence.seen.add(sampled.token, 1);

  Output piece{.id = sequence.id, .token_ids = {sampled.token}};
  if (sequence.logprobs >= 0) piece.logprobs = {logprobs_of(sampled, sequence.logprobs)};
  const bool is_end_token = std::ranges::count(end_tokens_, sampled.token) > 0;
  if (!is_end_token) piece.text = detokenizer_.push(sampled.token);
  if (is_end_token || detokenizer_.stopped()) {
    piece.append(end(FinishReason::stop));
  } else if (position + 1 == sequence.max_length) {
    piece.append(end(FinishReason::length));
  }
  return piece;
}

Output Job::end(FinishReason reason, std::string error) {
  return {
      .id = sequence_->id, .text = detokenizer_.flush(), .finish_reason = reason, .error = std::move(error)};
}

}  // namespace tercel
