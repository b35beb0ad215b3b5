// The memory and processors of the machine that this process runs on.
#pragma once

#include <unistd.h>

#include <cstddef>
#include <memory>

#include "tercel/backend.h"

namespace tercel {

/// Bytes that the process can still use, within its container's and its own limits.
size_t available_host_memory();

/// Processors that the process can keep busy, within its affinity mask and its container's quota.
int available_processors();

/// The process in which it was made. The child of a fork inherits objects, but not their threads.
class Birthplace {
 public:
  bool is_here() const { return process_ == getpid(); }

 private:
  pid_t process_ = getpid();
};

/// Zeroed pages, which take up memory only once they are touched.
Buffer allocate_host(size_t bytes);

/// A zeroed array that a `HostMatrix` can share.
template <class T>
std::shared_ptr<T> allocate_shared(size_t count) {
  const auto buffer = std::make_shared<Buffer>(allocate_host(count * sizeof(T)));
  return {buffer, buffer->data<T>()};
}

}  // namespace tercel
