#pragma once

#include <memory>
#include <span>

#include "engine/detokenizer.h"
#include "engine/sequence.h"
#include "tercel/engine.h"

namespace tercel {

/// A request in progress: it turns what is sampled into pieces of the answer, and knows when that is
/// complete.
class Job {
 public:
  /// Throws `InvalidArgument` unless the model can serve the request.
  Job(const Request& request, const ModelInfo& model, const Vocabulary& vocabulary);

  /// A job that only computes the logits of its tokens, into `Sequence::logits`.
  static Job scoring(std::span<const int32_t> tokens, const ModelInfo& model, const Vocabulary& vocabulary);

  const std::shared_ptr<Sequence>& sequence() const { return sequence_; }

  /// Takes the token that was sampled for `position`.
  Output accept(int32_t position, const Sampled& sampled);
  /// The last piece of an answer that ends early.
  Output end(FinishReason reason, std::string error = {});

  Listener listener;

 private:
  Job(const Request& request, const ModelInfo& model, const Vocabulary& vocabulary, int32_t spare_positions);

  std::shared_ptr<Sequence> sequence_;
  std::span<const int32_t> end_tokens_;
  Detokenizer detokenizer_;
};

}  // namespace tercel
