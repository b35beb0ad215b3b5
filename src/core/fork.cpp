#include "core/fork.h"

#include <pthread.h>
#include <unistd.h>

#include "core/check.h"

namespace tercel {

pid_t this_process() {
  static pid_t process = [] {
    pthread_atfork(nullptr, nullptr, [] { process = getpid(); });
    return getpid();
  }();
  return process;
}

void Birthplace::require_here(std::string_view event, std::string_view remedy) const {
  require<Error>(is_here(), "{} before this process forked: {}", event, remedy);
}

}  // namespace tercel
