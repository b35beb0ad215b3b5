#include "device_memory.h"

namespace tercel::onnx {
namespace {

struct Transfer : OrtDataTransferImpl {
  Transfer(Device& on, const OrtMemoryInfo* info)
      : OrtDataTransferImpl{kApiVersion},
        device(on),
        memory(Ort::GetEpApi().MemoryInfo_GetMemoryDevice(info)) {
    Release = [](OrtDataTransferImpl* self) noexcept { delete static_cast<Transfer*>(self); };
    CanCopy = [](const OrtDataTransferImpl* self, const OrtMemoryDevice* from,
                 const OrtMemoryDevice* to) noexcept {
      const OrtEpApi& api = *Ort::GetApi().GetEpApi();
      const auto is_ours = [&](const OrtMemoryDevice* end) {
        return api.MemoryDevice_AreEqual(end, static_cast<const Transfer*>(self)->memory);
      };
      const auto is_hosts = [&](const OrtMemoryDevice* end) {
        return api.MemoryDevice_GetDeviceType(end) == OrtMemoryInfoDeviceType_CPU;
      };
      return is_ours(from) ? is_ours(to) || is_hosts(to) : is_hosts(from) && is_ours(to);
    };
    CopyTensors = [](OrtDataTransferImpl* self, const OrtValue** from, OrtValue** to, OrtSyncStream**,
                     size_t count) noexcept {
      return guarded([&] {
        Device& device = static_cast<Transfer*>(self)->device;
        const auto lock = device.lock();
        for (size_t i = 0; i < count; ++i) {
          const Ort::ConstValue source(from[i]);
          if (const size_t bytes = source.GetTensorSizeInBytes(); bytes > 0)
            device.stream().copy(Ort::UnownedValue(to[i]).GetTensorMutableRawData(),
                                 source.GetTensorRawData(), bytes);
        }
        device.stream().synchronize();
      });
    };
  }

  Device& device;
  const OrtMemoryDevice* memory;
};

struct Notification : OrtSyncNotificationImpl {
  explicit Notification(Stream& on) : OrtSyncNotificationImpl{kApiVersion}, stream(on) {
    Release = [](OrtSyncNotificationImpl* self) noexcept { delete static_cast<Notification*>(self); };
    Activate = [](OrtSyncNotificationImpl* self) noexcept {
      return guarded(
          [&] { static_cast<Notification*>(self)->wait = static_cast<Notification*>(self)->stream.mark(); });
    };
    WaitOnHost = [](OrtSyncNotificationImpl* self) noexcept {
      return guarded(static_cast<Notification*>(self)->wait);
    };
    WaitOnDevice = [](OrtSyncNotificationImpl* self, OrtSyncStream*) noexcept {
      return self->WaitOnHost(self);
    };
  }

  Stream& stream;
  Stream::Task wait = [] {};
};

/// Every one is the device's own stream.
struct SharedStream : OrtSyncStreamImpl {
  explicit SharedStream(Stream& on) : OrtSyncStreamImpl{kApiVersion}, stream(on) {
    Release = [](OrtSyncStreamImpl* self) noexcept { delete static_cast<SharedStream*>(self); };
    GetHandle = [](OrtSyncStreamImpl*) noexcept -> void* { return nullptr; };
    CreateNotification = [](OrtSyncStreamImpl* self, OrtSyncNotificationImpl** created) noexcept {
      return guarded([&] {
        *created = std::make_unique<Notification>(static_cast<SharedStream*>(self)->stream).release();
      });
    };
    Flush = [](OrtSyncStreamImpl* self) noexcept {
      return guarded([&] { static_cast<SharedStream*>(self)->stream.synchronize(); });
    };
    OnSessionRunEnd = [](OrtSyncStreamImpl*) noexcept -> OrtStatus* { return nullptr; };
  }

  Stream& stream;
};

}  // namespace

Allocator::Allocator(Device& device, const OrtMemoryInfo* info)
    : OrtAllocator{kApiVersion}, device_(device), info_(info) {
  Alloc = [](OrtAllocator* self, size_t bytes) -> void* {
    Device& owner = static_cast<Allocator*>(self)->device_;
    const auto lock = owner.lock();
    try {
      return owner.take(bytes);
    } catch (const std::exception&) {
      return nullptr;
    }
  };
  Free = [](OrtAllocator* self, void* data) {
    Device& owner = static_cast<Allocator*>(self)->device_;
    const auto lock = owner.lock();
    owner.release(data);
  };
  Info = [](const OrtAllocator* self) { return static_cast<const Allocator*>(self)->info_; };
}

OrtDataTransferImpl* create_transfer(Device& device, const OrtMemoryInfo* info) {
  return new Transfer(device, info);
}

OrtSyncStreamImpl* create_stream(Device& device) { return new SharedStream(device.stream()); }

}  // namespace tercel::onnx
