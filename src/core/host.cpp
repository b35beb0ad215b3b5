#include "core/host.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <limits>
#include <optional>

#include "core/check.h"
#include "core/control_groups.h"

namespace tercel {
namespace {

std::optional<int64_t> address_space_headroom() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return static_cast<int64_t>(limit.rlim_cur) -
         read_number("/proc/self/status", "VmSize:").value_or(0) * 1024;
}

}  // namespace

size_t available_host_memory() {
  const auto kibibytes = read_number("/proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : std::numeric_limits<int64_t>::max();
  for (const auto headroom : {ControlGroups().memory_headroom(), address_space_headroom()}) {
    bytes = std::min(bytes, headroom.value_or(bytes));
  }
  return std::max<int64_t>(bytes, 0);
}

int available_processors() {
  cpu_set_t allowed;
  const int64_t count = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  return static_cast<int>(std::min(count, ControlGroups().processors().value_or(count)));
}

Buffer allocate_host(size_t bytes) {
  if (bytes == 0) return {};
  void* data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) fail<OutOfMemory>("out of memory: cannot allocate {}", format_bytes(bytes));
  return {data, bytes, [](void* pages, size_t size) { munmap(pages, size); }};
}

Buffer allocate_huge_pages(size_t bytes) {
  Buffer buffer = allocate_host(bytes);
  madvise(buffer.data(), buffer.size(), MADV_HUGEPAGE);
  return buffer;
}

}  // namespace tercel
