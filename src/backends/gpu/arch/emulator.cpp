#include "backends/gpu/arch/emulator.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "backends/gpu/arch/banks.h"
#include "backends/gpu/arch/fibre.h"
#include "core/check.h"

namespace tercel::gpu::emulator {
namespace {

constexpr size_t kCopyBytes = 16;
constexpr std::byte kPoison{0xff};  // NaN in every floating-point type

enum class State : uint8_t { ready, at_warp_barrier, at_block_barrier, done };

struct Copy {
  void* to;
  std::array<std::byte, kCopyBytes> bytes;
  int group;
};

void serve();

struct Thread {
  Fibre fibre{serve};
  State state = State::done;
  std::vector<Copy> copies;
  std::vector<Access> accesses;  ///< since its warp last met
  int groups_committed = 0;
  int exchanges = 0;
  bool awaited_predecessor = false;
};

/// The block that is running. There is one machine, which runs one kernel at a time.
struct Machine {
  std::mutex busy;
  std::deque<Thread> threads;
  const std::function<void()>* kernel = nullptr;
  int lanes = 0;
  int blocks = 0;
  int block = 0;
  int running = 0;
  Thread* current = nullptr;
  std::vector<std::byte> shared;
  std::vector<std::array<std::byte, kExchangeBytes>> exchanges;
  const char* fault = nullptr;
  char planted_map = 0;
  std::optional<BankCounts> banks;
} machine;

void pause(State state) {
  machine.current->state = state;
  machine.current->fibre.yield();
}

void serve() {
  while (true) {
    (*machine.kernel)();
    pause(State::done);
  }
}

void count_conflicts(int first_thread) {
  const auto lanes = machine.threads.begin() + first_thread;
  const size_t instructions = lanes->accesses.size();
  if (std::any_of(lanes, lanes + machine.lanes,
                  [&](const Thread& lane) { return lane.accesses.size() != instructions; }))
    return report("the lanes of a warp note different accesses to shared memory");
  std::vector<Access> accesses(machine.lanes);
  for (size_t i = 0; i < instructions; ++i) {
    for (int lane = 0; lane < machine.lanes; ++lane) accesses[lane] = lanes[lane].accesses[i];
    machine.banks->conflicts += conflicts_among(accesses);
    ++machine.banks->instructions;
  }
  for (int lane = 0; lane < machine.lanes; ++lane) lanes[lane].accesses.clear();
}

/// Runs a warp until it reaches a block barrier or its end, and says which.
State run_warp(int warp) {
  const int first = warp * machine.lanes;
  State state = machine.threads[first].state;
  while (state != State::done) {
    for (int lane = 0; lane < machine.lanes; ++lane) {
      machine.running = first + lane;
      machine.current = &machine.threads[machine.running];
      machine.current->fibre.resume();
      if (lane > 0 && machine.current->state != state)
        machine.fault = "the lanes of a warp wait at different barriers";
      state = machine.current->state;
    }
    if (machine.banks) count_conflicts(first);
    if (machine.fault) return State::done;
    if (state == State::at_block_barrier) break;
  }
  return state;
}

void run_block(int threads) {
  for (int i = 0; i < threads; ++i) {
    Thread& thread = machine.threads[i];
    thread.state = State::ready;
    thread.copies.clear();
    thread.groups_committed = thread.exchanges = 0;
    thread.awaited_predecessor = false;
  }
  std::ranges::fill(machine.shared, kPoison);

  const int warps = threads / machine.lanes;
  for (int finished = 0; finished < warps && !machine.fault;) {
    finished = 0;
    for (int i = 0; i < warps && !machine.fault; ++i) {
      finished += run_warp(machine.block % 2 == 0 ? i : warps - 1 - i) == State::done ? 1 : 0;
    }
    if (finished > 0 && finished < warps && !machine.fault)
      machine.fault = "a warp ended while others wait for it";
  }
  if (!machine.threads[0].awaited_predecessor && !machine.fault)
    machine.fault = "it never awaited its predecessor";
}

}  // namespace

void run(const Grid& grid, int threads, int lanes, int64_t most_shared_bytes,
         const std::function<void()>& kernel) {
  require<DeviceError>(grid.shared_bytes <= most_shared_bytes, "a kernel asks for {} bytes of shared memory",
                       grid.shared_bytes);
  const std::scoped_lock lock(machine.busy);
  machine.threads.resize(std::max<size_t>(machine.threads.size(), threads));
  machine.kernel = &kernel;
  // For tests of what follows a fault: the device fails once this file exists.
  static const char* const kFuse = std::getenv("TERCEL_EMULATED_FAULT");
  require<DeviceError>(!kFuse || access(kFuse, F_OK) != 0, "an emulated fault");
  const char* planted = std::getenv("TERCEL_EMULATED_WRONG_MAP");
  machine.planted_map = planted ? *planted : '\0';
  machine.blocks = static_cast<int>(grid.blocks);
  machine.lanes = lanes;
  machine.shared = std::vector<std::byte>(grid.shared_bytes);  // exactly, so that a sanitizer sees overruns
  machine.exchanges.resize(2 * threads / lanes);

  for (machine.block = 0; machine.block < grid.blocks; ++machine.block) {
    run_block(threads);
    if (const char* fault = std::exchange(machine.fault, nullptr)) {
      machine.threads.clear();
      fail<DeviceError>("block {} of a kernel failed: {}", machine.block, fault);
    }
  }
}

int block_index() { return machine.block; }
int block_count() { return machine.blocks; }
int thread_index() { return machine.running; }
std::byte* shared_memory() { return machine.shared.data(); }

void sync_block() { pause(State::at_block_barrier); }
void sync_warp() { pause(State::at_warp_barrier); }
void await_predecessor() { machine.current->awaited_predecessor = true; }

void* next_exchange() {
  // Two in turn: one lane may fill the next while another still reads the last.
  return machine.exchanges[machine.running / machine.lanes * 2 + machine.current->exchanges++ % 2].data();
}

void copy_async(void* to, const void* from) {
  require_alignment(to);
  require_alignment(from);
  Copy& copy = machine.current->copies.emplace_back(Copy{to, {}, machine.current->groups_committed});
  if (from) std::memcpy(copy.bytes.data(), from, kCopyBytes);
  std::fill_n(static_cast<std::byte*>(to), kCopyBytes, kPoison);
}

void commit_copies() { ++machine.current->groups_committed; }

void await_copies(int pending) {
  auto& copies = machine.current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < machine.current->groups_committed - pending; ++copy) {
    std::memcpy(copy->to, copy->bytes.data(), kCopyBytes);
  }
  copies.erase(copies.begin(), copy);
}

void require_alignment(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % kCopyBytes != 0) report("a vector is misaligned");
}

void report(const char* fault) { machine.fault = fault; }

void note_access(const void* shared, int bytes, bool is_write) {
  const auto offset =
      shared ? static_cast<int32_t>(static_cast<const std::byte*>(shared) - shared_memory()) : Access::kIdle;
  if (shared && offset % bytes != 0) report("an access to shared memory is misaligned");
  if (machine.banks) machine.current->accesses.push_back({offset, static_cast<int16_t>(bytes), is_write});
}

char planted_map() { return machine.planted_map; }

/// Starts to count, or stops and gives the counts.
extern "C" [[gnu::visibility("default")]] void tercel_count_bank_conflicts(BankCounts* result) {
  if (result) *result = machine.banks.value_or(BankCounts{});
  machine.banks = result ? std::nullopt : std::optional(BankCounts{});
}

}  // namespace tercel::gpu::emulator
