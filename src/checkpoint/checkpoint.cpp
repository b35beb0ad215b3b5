#include "checkpoint/checkpoint.h"

#include "checkpoint/rearrange.h"
#include "core/check.h"

namespace tercel {

HostMatrix Checkpoint::matrix(const std::string& layer, int64_t outputs, int64_t inputs,
                              bool transposed) const {
  if (find_codes(tensors_, layer) || tensors_.has(layer + ".qzeros")) {
    require<CheckpointError>(is_quantized(), "{} is quantized, but the checkpoint has no quantization_config",
                             layer);
    return quantization_->read_layer(tensors_, layer, outputs, inputs);
  }
  if (transposed) return transpose(tensors_.matrix(layer + ".weight", inputs, outputs));
  return tensors_.matrix(layer + ".weight", outputs, inputs);
}

}  // namespace tercel
