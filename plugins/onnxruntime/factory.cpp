// The library's entry points. It is registered once for each device, under a name such as Tercel-cuda.
#include <algorithm>
#include <optional>
#include <span>

#include "device_memory.h"
#include "provider.h"

namespace tercel::onnx {
namespace {

constexpr std::string_view kPrefix = "Tercel-";

/// Not a vendor's own, so that ONNX Runtime never takes our memory for that of its own GPU providers.
constexpr uint32_t kVendorId = 0x7e2c;

class Factory : public OrtEpFactory {
 public:
  explicit Factory(std::string name)
      : OrtEpFactory{kApiVersion}, name_(std::move(name)), device_(name_.substr(kPrefix.size())) {
    GetName = [](const OrtEpFactory* self) noexcept { return of(self).name_.c_str(); };
    GetVendor = [](const OrtEpFactory*) noexcept { return "Tercel"; };
    GetVendorId = [](const OrtEpFactory*) noexcept { return kVendorId; };
    GetVersion = [](const OrtEpFactory*) noexcept { return TERCEL_VERSION; };
    GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* found, size_t count,
                             OrtEpDevice** offered, size_t, size_t* offers) noexcept {
      return guarded([&] {
        offered[0] = of(self).offer({found, count});
        *offers = 1;
      });
    };
    CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const*, size_t,
                  const OrtSessionOptions*, const OrtLogger*, OrtEp** provider) noexcept {
      return guarded(
          [&] { *provider = std::make_unique<Provider>(of(self).name_, of(self).device_).release(); });
    };
    ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept { delete static_cast<Provider*>(provider); };
    serve_memory();
  }

  Factory(const Factory&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): the constructor has had the API already
  ~Factory() { Ort::GetEpApi().ReleaseHardwareDevice(gpu_); }

 private:
  static Factory& of(OrtEpFactory* self) { return *static_cast<Factory*>(self); }
  static const Factory& of(const OrtEpFactory* self) { return *static_cast<const Factory*>(self); }

  /// On the CPU, ONNX Runtime's own memory serves.
  void serve_memory() {
    if (!device_.is_host()) {
      static uint32_t devices = 0;
      memory_ = Ort::MemoryInfo(name_.c_str(), OrtMemoryInfoDeviceType_GPU, kVendorId, devices++,
                                OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator);
      allocator_.emplace(device_, memory_);
    }
    CreateAllocator = [](OrtEpFactory* self, const OrtMemoryInfo*, const OrtKeyValuePairs*,
                         OrtAllocator** allocator) noexcept -> OrtStatus* {
      auto& ours = of(self).allocator_;
      *allocator = ours ? &*ours : nullptr;
      return nullptr;
    };
    ReleaseAllocator = [](OrtEpFactory*, OrtAllocator*) noexcept {};
    CreateDataTransfer = [](OrtEpFactory* self, OrtDataTransferImpl** transfer) noexcept {
      return guarded([&] {
        *transfer = of(self).allocator_ ? create_transfer(of(self).device_, of(self).memory_) : nullptr;
      });
    };
    IsStreamAware = [](const OrtEpFactory* self) noexcept { return !of(self).device_.is_host(); };
    CreateSyncStreamForDevice = [](OrtEpFactory* self, const OrtMemoryDevice*, const OrtKeyValuePairs*,
                                   OrtSyncStreamImpl** stream) noexcept {
      return guarded([&] { *stream = create_stream(of(self).device_); });
    };
  }

  /// ONNX Runtime does not find every GPU, so we describe ours to it.
  OrtEpDevice* offer(std::span<const OrtHardwareDevice* const> found) {
    const OrtEpApi& api = Ort::GetEpApi();
    if (!device_.is_host() && !gpu_)
      Ort::ThrowOnError(
          api.CreateHardwareDevice(OrtHardwareDeviceType_GPU, kVendorId, 0, "Tercel", nullptr, &gpu_));
    const auto cpu = std::ranges::find(found, OrtHardwareDeviceType_CPU, Ort::GetApi().HardwareDevice_Type);
    require(gpu_ || cpu != found.end(), "ONNX Runtime has found no CPU");
    OrtEpDevice* offered = nullptr;
    Ort::ThrowOnError(api.CreateEpDevice(this, gpu_ ? gpu_ : *cpu, nullptr, nullptr, &offered));
    if (gpu_) Ort::ThrowOnError(api.EpDevice_AddAllocatorInfo(offered, memory_));
    return offered;
  }

  std::string name_;
  Device device_;
  OrtHardwareDevice* gpu_ = nullptr;
  Ort::MemoryInfo memory_{nullptr};
  std::optional<Allocator> allocator_;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] OrtStatus* CreateEpFactories(const char* name,
                                                                       const OrtApiBase* base,
                                                                       const OrtLogger* /*logger*/,
                                                                       OrtEpFactory** factories,
                                                                       size_t /*most*/, size_t* count) {
  const OrtApi* api = base->GetApi(kApiVersion);
  if (!api) return base->GetApi(1)->CreateStatus(ORT_FAIL, "Tercel needs ONNX Runtime 1.24 or later");
  Ort::InitApi(api);
  return guarded([&] {
    require(std::string_view(name).starts_with(kPrefix),
            "register this library as Tercel-cpu, Tercel-cuda or Tercel-rocm");
    factories[0] = new Factory(name);
    *count = 1;
  });
}

extern "C" [[gnu::visibility("default")]] OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<Factory*>(factory);
  return nullptr;
}

}  // namespace tercel::onnx
