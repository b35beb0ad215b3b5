#include <cuda_runtime_api.h>

#include <array>
#include <cstring>
#include <limits>
#include <vector>

#include "backends/gpu/arch/cuda_launch.h"
#include "backends/gpu/runtime.h"
#include "core/check.h"

namespace tercel::gpu {
namespace {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so not again by the next call
  if (status == cudaErrorMemoryAllocation) fail<OutOfMemory>("out of GPU memory while {}", doing);
  fail<DeviceError>("CUDA failed while {}: {}", doing, cudaGetErrorString(status));
}

class CudaStream final : public Stream {
 public:
  CudaStream() { check(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking), "creating a stream"); }
  explicit CudaStream(cudaStream_t borrowed) : handle_(borrowed), is_borrowed_(true) {}
  ~CudaStream() override {
    if (!is_borrowed_) cudaStreamDestroy(handle_);
  }

  cudaStream_t handle() const { return handle_; }

  void copy(void* to, const void* from, size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle_), "copying");
  }

  Task mark() override {
    cudaEvent_t created = nullptr;
    check(cudaEventCreateWithFlags(&created, cudaEventDisableTiming), "creating an event");
    const std::shared_ptr<CUevent_st> event(created, cudaEventDestroy);
    check(cudaEventRecord(created, handle_), "recording an event");
    return [event] { check(cudaEventSynchronize(event.get()), "running kernels"); };
  }

  Task record(Task ops) override {
    const auto graph = capture(ops);
    cudaGraphExec_t created = nullptr;
    check(cudaGraphInstantiateWithFlags(&created, graph.get(), 0), "preparing a graph");
    const std::shared_ptr<CUgraphExec_st> replay(created, cudaGraphExecDestroy);
    return [this, replay] { check(cudaGraphLaunch(replay.get(), handle_), "launching a graph"); };
  }

 private:
  std::shared_ptr<CUgraph_st> capture(const Task& ops) {
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(handle_, cudaStreamCaptureModeRelaxed), "recording a graph");
    try {
      ops();
    } catch (...) {
      if (cudaStreamEndCapture(handle_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    check(cudaStreamEndCapture(handle_, &graph), "recording a graph");
    return {graph, cudaGraphDestroy};
  }

  cudaStream_t handle_ = nullptr;
  bool is_borrowed_ = false;
};

/// Lets this thread allocate while a caller records a graph, which CUDA would otherwise take for a mistake.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

std::vector<const void*>& entry_points() {
  static std::vector<const void*> all;
  return all;
}

}  // namespace

Device open_device() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  require<DeviceError>(driver != 0, "no NVIDIA driver is installed");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, 0), "looking for a GPU");
  require<DeviceError>(properties.major >= 8,
                       "{} has compute capability {}.{}, and Tercel needs 8.0 (Ampere) or later",
                       properties.name, properties.major, properties.minor);
  int kilohertz = 0;
  check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, 0), "looking for a GPU");
  const double bandwidth = 2e3 * kilohertz * properties.memoryBusWidth / 8;  // two transfers a cycle
  return {"cuda", properties.name, properties.multiProcessorCount, bandwidth, properties.major == 9};
}

void load_device_kernels() {
  cudaFuncAttributes attributes{};
  for (const void* entry : entry_points()) cudaFuncGetAttributes(&attributes, entry);
  cudaGetLastError();  // other cards have no code for Hopper's kernels
}

size_t free_device_memory() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "measuring free memory");
  return free;
}

Buffer allocate_device(size_t bytes) {
  if (bytes == 0) return {};
  const OutsideCapture allowed;
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), fmt::format("allocating {}", format_bytes(bytes)).c_str());
  Buffer buffer(data, bytes, [](void* memory, size_t) { cudaFree(memory); });
  check(cudaMemsetAsync(data, 0, bytes, cudaStreamPerThread), "zeroing memory");
  check(cudaStreamSynchronize(cudaStreamPerThread), "zeroing memory");
  return buffer;
}

Buffer allocate_pinned(size_t bytes) {
  if (bytes == 0) return {};
  const OutsideCapture allowed;
  void* data = nullptr;
  check(cudaMallocHost(&data, bytes), "pinning host memory");
  return {std::memset(data, 0, bytes), bytes, [](void* memory, size_t) { cudaFreeHost(memory); }};
}

std::unique_ptr<Stream> create_device_stream() { return std::make_unique<CudaStream>(); }

std::unique_ptr<Stream> borrow_device_stream(void* handle) {
  return std::make_unique<CudaStream>(static_cast<cudaStream_t>(handle));
}

bool CudaKernel::enlist(const void* entry) {
  entry_points().push_back(entry);
  return true;
}

CudaKernel::CudaKernel(const void* entry, int threads) : entry_(entry), threads_(threads) {
  int most = 0;
  check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0), "loading a kernel");
  check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, most), "loading a kernel");
  // Kernels can share a multiprocessor only if they divide its memory alike.
  check(cudaFuncSetAttribute(entry, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "loading a kernel");
  // A newer card may be running Ampere's PTX, in which `await_predecessor` does nothing.
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, entry), "loading a kernel");
  starts_early_ = attributes.ptxVersion >= 90;
}

void CudaKernel::launch(const Grid& grid, const void* params) const {
  require(grid.blocks <= std::numeric_limits<int32_t>::max(),
          "the op needs {} blocks, too many for one launch", grid.blocks);
  const auto* stream = dynamic_cast<const CudaStream*>(grid.stream);
  require(stream != nullptr, "the op needs a stream from the same back end");

  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.blocks)),
                            .blockDim = dim3(grid.threads > 0 ? grid.threads : threads_),
                            .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                            .stream = stream->handle(),
                            .attrs = attributes.data()};
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  if (starts_early_)
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  if (grid.cluster > 1)
    add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  void* arguments[] = {const_cast<void*>(params)};
  check(cudaLaunchKernelExC(&config, entry_, arguments), "launching a kernel");
}

}  // namespace tercel::gpu
