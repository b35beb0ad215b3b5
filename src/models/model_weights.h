#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "models/architecture.h"
#include "tercel/backend.h"

namespace tercel {

struct Projection {
  const Weight* weight = nullptr;
  const float* bias = nullptr;
};

/// A gate's outputs alternate with those that it gates. So do the two halves of each query and key head,
/// which leaves their dot products as they were and makes every rotary pair neighbours.
struct LayerWeights {
  Norm attention_norm;
  Projection qkv;
  Norm query_norm;
  Norm key_norm;
  Projection attention_output;
  Norm mlp_norm;
  Projection mlp_input;
  Projection mlp_output;
};

struct LoadOptions {
  DType dtype = DType::float32;  ///< of the activations
  Quantization quantize = Quantization::none;
  std::function<void(double)> on_progress;
  /// Optional: all the layers' matrices, by name.
  const std::map<std::string, Int4Matrix>* replacements = nullptr;
};

/// A transformer's weights on a device. The architecture must come from `as_stored`.
struct ModelWeights {
  static ModelWeights load(Backend& backend, const Checkpoint& checkpoint, const Architecture& model,
                           const LoadOptions& options);

  // For work that takes a model a part at a time. The other parts stay empty.
  static ModelWeights load_ends(Backend& backend, const Checkpoint& checkpoint, const Architecture& model,
                                const LoadOptions& options);
  static ModelWeights load_layer(Backend& backend, const Checkpoint& checkpoint, const Architecture& model,
                                 int64_t index, const LoadOptions& options);

  const Weight* token_embedding = nullptr;
  const Weight* position_embedding = nullptr;
  const Weight* type_embedding = nullptr;
  Norm embedding_norm;
  std::vector<LayerWeights> layers;
  Norm final_norm;
  const Weight* head = nullptr;  ///< only in a decoder

  bool int4 = false;
  int64_t bytes_per_step = 0;

  // What the pointers above point to.
  std::vector<std::unique_ptr<Weight>> matrices;
  std::vector<Buffer> vectors;
};

/// The type that was asked for if the device has it, or else the default.
DType choose_dtype(std::optional<DType> wanted, const Architecture& model, const DeviceInfo& device);

/// Copies floats to a back end's device, and waits for them to arrive.
Buffer upload(Backend& backend, Stream& stream, std::span<const float> values);

}  // namespace tercel
