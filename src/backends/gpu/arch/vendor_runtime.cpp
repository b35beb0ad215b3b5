// Streams and memory, on CUDA and on HIP.
#include <cstdlib>
#include <cstring>
#include <type_traits>

#include "backends/gpu/arch/vendor_api.h"
#include "core/check.h"

namespace tercel::gpu {
namespace {

#if defined(__HIP_PLATFORM_AMD__)
constexpr const char* kVendor = "HIP";
constexpr auto kOutOfMemory = hipErrorOutOfMemory;
hipError_t pin(void** data, size_t bytes) { return hipHostMalloc(data, bytes, hipHostMallocCoherent); }
constexpr auto kUnpin = hipHostFree;
#else
constexpr const char* kVendor = "CUDA";
constexpr auto kOutOfMemory = cudaErrorMemoryAllocation;
cudaError_t pin(void** data, size_t bytes) { return cudaMallocHost(data, bytes); }
constexpr auto kUnpin = cudaFreeHost;
#endif

/// For a call whose failure nobody could act on.
void ignore(TERCEL_API(Error_t) /*status*/) {}

template <class Handle>
auto owner_of(Handle handle, TERCEL_API(Error_t) (*destroy)(Handle)) {
  return std::shared_ptr<std::remove_pointer_t<Handle>>(handle,
                                                        [destroy](Handle owned) { ignore(destroy(owned)); });
}

class DeviceStream final : public Stream {
 public:
  DeviceStream() {
    check(TERCEL_API(StreamCreateWithFlags)(&handle_, TERCEL_API(StreamNonBlocking)), "creating a stream");
  }
  explicit DeviceStream(TERCEL_API(Stream_t) borrowed) : handle_(borrowed), is_borrowed_(true) {}
  ~DeviceStream() override {
    if (!is_borrowed_) ignore(TERCEL_API(StreamDestroy)(handle_));
  }

  auto handle() const { return handle_; }

  void copy(void* to, const void* from, size_t bytes) override {
    check(TERCEL_API(MemcpyAsync)(to, from, bytes, TERCEL_API(MemcpyDefault), handle_), "copying");
  }

  Task mark() override {
    TERCEL_API(Event_t) created = nullptr;
    check(TERCEL_API(EventCreateWithFlags)(&created, TERCEL_API(EventDisableTiming)), "creating an event");
    const auto event = owner_of(created, TERCEL_API(EventDestroy));
    check(TERCEL_API(EventRecord)(created, handle_), "recording an event");
    return [event] { check(TERCEL_API(EventSynchronize)(event.get()), "running kernels"); };
  }

  Task record(Task ops) override {
    static const bool kIsOff = std::getenv("TERCEL_NO_GRAPHS") != nullptr;
    if (kIsOff) return ops;
    const auto graph = owner_of(capture(ops), TERCEL_API(GraphDestroy));
    TERCEL_API(GraphExec_t) created = nullptr;
    check(TERCEL_API(GraphInstantiateWithFlags)(&created, graph.get(), 0), "preparing a graph");
    return [this, replay = owner_of(created, TERCEL_API(GraphExecDestroy))] {
      check(TERCEL_API(GraphLaunch)(replay.get(), handle_), "launching a graph");
    };
  }

 private:
  TERCEL_API(Graph_t) capture(const Task& ops) {
    TERCEL_API(Graph_t) graph = nullptr;
    check(TERCEL_API(StreamBeginCapture)(handle_, TERCEL_API(StreamCaptureModeRelaxed)), "recording a graph");
    try {
      ops();
    } catch (...) {
      if (TERCEL_API(StreamEndCapture)(handle_, &graph) == TERCEL_API(Success))
        ignore(TERCEL_API(GraphDestroy)(graph));
      throw;
    }
    check(TERCEL_API(StreamEndCapture)(handle_, &graph), "recording a graph");
    return graph;
  }

  TERCEL_API(Stream_t) handle_ = nullptr;
  bool is_borrowed_ = false;
};

/// Lets this thread allocate while a caller records a graph, which the runtime would otherwise take for a
/// mistake.
class OutsideCapture {
 public:
  OutsideCapture() { ignore(TERCEL_API(ThreadExchangeStreamCaptureMode)(&mode_)); }
  ~OutsideCapture() { ignore(TERCEL_API(ThreadExchangeStreamCaptureMode)(&mode_)); }

 private:
  TERCEL_API(StreamCaptureMode) mode_ = TERCEL_API(StreamCaptureModeRelaxed);
};

}  // namespace

void check(TERCEL_API(Error_t) status, const char* doing) {
  if (status == TERCEL_API(Success)) return;
  ignore(TERCEL_API(GetLastError)());  // reported here, so not again by the next call
  if (status == kOutOfMemory) fail<OutOfMemory>("out of GPU memory while {}", doing);
  fail<DeviceError>("{} failed while {}: {}", kVendor, doing, TERCEL_API(GetErrorString)(status));
}

TERCEL_API(Stream_t) handle_of(Stream* stream) {
  const auto* ours = dynamic_cast<const DeviceStream*>(stream);
  require(ours != nullptr, "the op needs a stream from the same back end");
  return ours->handle();
}

size_t free_device_memory() {
  size_t free = 0;
  size_t total = 0;
  check(TERCEL_API(MemGetInfo)(&free, &total), "measuring free memory");
  return free;
}

Buffer allocate_device(size_t bytes) {
  if (bytes == 0) return {};
  const OutsideCapture allowed;
  void* data = nullptr;
  check(TERCEL_API(Malloc)(&data, bytes), fmt::format("allocating {}", format_bytes(bytes)).c_str());
  Buffer buffer(data, bytes, [](void* memory, size_t) { ignore(TERCEL_API(Free)(memory)); });
  check(TERCEL_API(MemsetAsync)(data, 0, bytes, TERCEL_API(StreamPerThread)), "zeroing memory");
  check(TERCEL_API(StreamSynchronize)(TERCEL_API(StreamPerThread)), "zeroing memory");
  return buffer;
}

Buffer allocate_pinned(size_t bytes) {
  if (bytes == 0) return {};
  const OutsideCapture allowed;
  void* data = nullptr;
  check(pin(&data, bytes), "pinning host memory");
  return {std::memset(data, 0, bytes), bytes, [](void* memory, size_t) { ignore(kUnpin(memory)); }};
}

std::unique_ptr<Stream> create_device_stream() { return std::make_unique<DeviceStream>(); }

std::unique_ptr<Stream> borrow_device_stream(void* handle) {
  return std::make_unique<DeviceStream>(static_cast<TERCEL_API(Stream_t)>(handle));
}

}  // namespace tercel::gpu
