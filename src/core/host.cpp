#include "core/host.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "core/arithmetic.h"
#include "core/check.h"

namespace tercel {
namespace {

/// The number after the word `key` in a file, or with no key the number that starts it.
std::optional<int64_t> read_number(const std::string& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// What a control group has left. Its page cache gives way, so only anonymous memory counts as used.
std::optional<int64_t> group_headroom(const std::string& folder, const char* limit_file,
                                      const char* used_key) {
  const auto limit = read_number(folder + limit_file);
  if (!limit) return std::nullopt;
  return *limit - read_number(folder + "memory.stat", used_key).value_or(0);
}

std::optional<int64_t> address_space_headroom() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return static_cast<int64_t>(limit.rlim_cur) -
         read_number("/proc/self/status", "VmSize:").value_or(0) * 1024;
}

std::optional<int64_t> processor_quota() {
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream file("/sys/fs/cgroup/cpu.max"); !(file >> quota >> period)) {
    quota = read_number("/sys/fs/cgroup/cpu/cpu.cfs_quota_us").value_or(0);
    period = read_number("/sys/fs/cgroup/cpu/cpu.cfs_period_us").value_or(0);
  }
  return quota > 0 && period > 0 ? std::optional(ceil_div(quota, period)) : std::nullopt;
}

}  // namespace

size_t available_host_memory() {
  const auto kibibytes = read_number("/proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : std::numeric_limits<int64_t>::max();
  for (const auto headroom : {group_headroom("/sys/fs/cgroup/", "memory.max", "anon"),
                              group_headroom("/sys/fs/cgroup/memory/", "memory.limit_in_bytes", "total_rss"),
                              address_space_headroom()}) {
    bytes = std::min(bytes, headroom.value_or(bytes));
  }
  return std::max<int64_t>(bytes, 0);
}

int available_processors() {
  cpu_set_t allowed;
  const int64_t count = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  return static_cast<int>(std::min(count, processor_quota().value_or(count)));
}

Buffer allocate_host(size_t bytes) {
  if (bytes == 0) return {};
  void* data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) fail<OutOfMemory>("out of memory: cannot allocate {}", format_bytes(bytes));
  return {data, bytes, [](void* pages, size_t size) { munmap(pages, size); }};
}

}  // namespace tercel
