// A GPU's memory and stream, as ONNX Runtime wants to see them.
#pragma once

#include "api.h"
#include "device.h"

namespace tercel::onnx {

class Allocator : public OrtAllocator {
 public:
  Allocator(Device& device, const OrtMemoryInfo* info);

 private:
  Device& device_;
  const OrtMemoryInfo* info_;
};

// ONNX Runtime owns these, and releases them.
OrtDataTransferImpl* create_transfer(Device& device, const OrtMemoryInfo* info);
OrtSyncStreamImpl* create_stream(Device& device);

}  // namespace tercel::onnx
