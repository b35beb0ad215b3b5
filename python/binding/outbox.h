#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "tercel/request.h"

namespace tercel::python {

/// Where the engine leaves answers for Python to collect, so that it never has to take the GIL.
class Outbox {
 public:
  /// Unless it `streams`, a listener leaves one whole answer.
  Listener listener(bool streams) const {
    return [state = state_, streams, held = Output()](const Output& piece) mutable {
      held.append(piece);
      if (!streams && held.finish_reason == FinishReason::none) return;
      const std::scoped_lock lock(state->mutex);
      state->outputs.push_back(std::exchange(held, {}));
      state->filled.notify_one();
    };
  }

  /// All that is there, once there is anything or the time is up.
  std::vector<Output> take(std::chrono::milliseconds patience) const {
    std::unique_lock lock(state_->mutex);
    state_->filled.wait_for(lock, patience, [&] { return !state_->outputs.empty(); });
    return std::exchange(state_->outputs, {});
  }

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable filled;
    std::vector<Output> outputs;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace tercel::python
