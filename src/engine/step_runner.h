#pragma once

#include <map>
#include <memory>
#include <span>

#include "engine/sequence.h"
#include "engine/step_arena.h"
#include "models/decoder.h"

namespace tercel {

/// Turns the scheduler's steps into work on the device. A step may be launched while the one before it still
/// runs: a token that is being sampled stays on the device, and its sequence holds a reference to it
/// meanwhile.
class StepRunner {
 public:
  struct Launched {
    Step step;
    std::span<const Sampled> results;  ///< one for each output of each piece, in order
    Stream::Task wait;                 ///< until the results are there
  };

  /// Tokens from `sampled_vocabulary` on are only padding, and are never chosen.
  StepRunner(Backend& backend, const Decoder& decoder, const KvCache& cache, Buffer workspace,
             int32_t sampled_vocabulary);

  /// The step before the last must have been waited for.
  Launched launch(Step step);

 private:
  struct Inputs {
    Batch batch;
    const SampleRow* rows = nullptr;
  };

  void make_room(const Step& step);
  Inputs stage(const Step& step, int64_t padding);
  SampleRow stage_scoring(const Sequence& sequence, int32_t position, int64_t result) const;
  SampleRow stage_sampling(Sequence& sequence, int64_t result);
  void compute(const Inputs& inputs) const;
  void replay(Inputs inputs);

  Backend& backend_;
  const Decoder& decoder_;
  const KvCache& cache_;
  int32_t sampled_vocabulary_;
  bool uses_graphs_;
  std::unique_ptr<Stream> stream_;
  Buffer workspace_;
  StepArena arena_;
  Buffer results_;  ///< two steps' worth, used in turn
  Buffer host_results_;
  int64_t first_result_ = 0;
  std::map<int64_t, Stream::Task> graphs_;  ///< of decode steps, by their number of rows
};

}  // namespace tercel
