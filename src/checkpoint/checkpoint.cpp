#include "checkpoint/checkpoint.h"

#include "checkpoint/rearrange.h"
#include "core/check.h"

namespace tercel {

HostMatrix Checkpoint::matrix(const std::string& layer, int64_t outputs, int64_t inputs,
                              bool transposed) const {
  if (tensors_.has(layer + ".qweight") || tensors_.has(layer + ".qzeros")) {
    require<CheckpointError>(gptq_.has_value(),
                             "{} is quantized, but the checkpoint has no quantization_config", layer);
    return read_gptq(tensors_, *gptq_, layer, outputs, inputs);
  }
  if (transposed) return transpose(tensors_.matrix(layer + ".weight", inputs, outputs));
  return tensors_.matrix(layer + ".weight", outputs, inputs);
}

}  // namespace tercel
