// The memory and processors of the machine that this process runs on.
#pragma once

#include <cstddef>
#include <memory>

#include "tercel/backend.h"

namespace tercel {

/// Bytes that the process can still use, within its cgroups' and its own limits.
size_t available_host_memory();

/// Processors that the process can keep busy, within its affinity mask and its cgroups' quotas.
int available_processors();

/// Zeroed pages, which take up memory only once they are touched.
Buffer allocate_host(size_t bytes);

/// Likewise, for memory that will all be used. Faults on small pages would cost more than filling them.
Buffer allocate_huge_pages(size_t bytes);

/// A zeroed array that a `HostMatrix` can share.
template <class T>
std::shared_ptr<T> allocate_shared(size_t count) {
  const auto buffer = std::make_shared<Buffer>(allocate_huge_pages(count * sizeof(T)));
  return {buffer, buffer->data<T>()};
}

}  // namespace tercel
