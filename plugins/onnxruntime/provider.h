#pragma once

#include <string>

#include "api.h"
#include "device.h"

namespace tercel::onnx {

/// One session's use of a device: it claims the nodes that our operators accept, and makes their kernels.
class Provider : public OrtEp {
 public:
  Provider(std::string name, Device& device);

 private:
  void claim_nodes(Ort::ConstGraph graph, OrtEpGraphSupportInfo* support) const;

  std::string name_;
  Device& device_;
  Ort::KernelRegistry registry_;
};

}  // namespace tercel::onnx
