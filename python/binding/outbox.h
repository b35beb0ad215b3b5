#pragma once

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/fork.h"
#include "tercel/request.h"

namespace tercel::python {

/// Where the engine leaves answers for Python to collect, so that it never has to take the GIL. The pieces of
/// one answer merge while they wait: a collector that falls behind gets fewer, and so catches up.
class Outbox {
 public:
  /// Unless it `streams`, a listener leaves one whole answer.
  Listener listener(bool streams) const {
    return [state = state_, streams, held = Output()](const Output& piece) mutable {
      held.append(piece);
      if (streams || held.finish_reason != FinishReason::none) state->put(std::exchange(held, {}));
    };
  }

  /// A file that is readable while there is something to take.
  int descriptor() const { return state_->bell; }

  void wait(std::chrono::milliseconds patience) const {
    pollfd bell{descriptor(), POLLIN};
    poll(&bell, 1, static_cast<int>(patience.count()));
  }

  std::vector<Output> take() const {
    birthplace_.require_here("the request was made", "load the model in the child");
    const std::scoped_lock lock(state_->mutex);
    eventfd_t rings = 0;
    eventfd_read(state_->bell, &rings);
    state_->places.clear();
    return std::exchange(state_->outputs, {});
  }

 private:
  struct State {
    State() { require<Error>(bell >= 0, "the process has too many open files"); }
    ~State() { close(bell); }

    void put(Output piece) {
      const std::scoped_lock lock(mutex);
      const auto [place, is_new] = places.try_emplace(piece.id, outputs.size());
      if (!is_new) return outputs[place->second].append(piece);
      outputs.push_back(std::move(piece));
      if (outputs.size() == 1) eventfd_write(bell, 1);
    }

    const int bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    std::mutex mutex;
    std::vector<Output> outputs;
    std::unordered_map<RequestId, size_t> places;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
  Birthplace birthplace_;
};

}  // namespace tercel::python
