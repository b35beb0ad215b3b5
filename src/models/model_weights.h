#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "models/spec.h"
#include "tercel/backend.h"

namespace tercel {

struct Projection {
  const Weight* weight = nullptr;
  const float* bias = nullptr;
};

/// The two halves of the rotated part of each query and key head alternate. That leaves their dot products as
/// they were, and makes every rotary pair neighbours.
struct AttentionWeights {
  Projection qkv;
  Norm query_norm;
  Norm key_norm;
  Projection output;
  /// Optional: [heads, 2 * positions - 1], by how far the key is after the query, from 1 - positions on.
  const float* relative_bias = nullptr;
};

/// The gates alternate with the outputs that they gate, as `Linear::gated` needs.
struct MlpWeights {
  Projection input;
  Projection output;
};

/// As in `NormPlacement`.
struct PlacedNorms {
  Norm input;
  Norm output;
  Norm sum;
};

struct LayerWeights {
  PlacedNorms attention_norms;
  AttentionWeights attention;
  PlacedNorms mlp_norms;
  MlpWeights mlp;
};

struct LoadOptions {
  DType dtype = DType::float32;  ///< of the activations
  Quantization quantize = Quantization::none;
  std::function<void(double)> on_progress;
  /// Optional: all the layers' matrices, by name.
  const std::map<std::string, Int4Matrix>* replacements = nullptr;
};

/// A transformer's weights on a device. The spec must come from `as_stored`.
struct ModelWeights {
  static ModelWeights load(Backend& backend, const Checkpoint& checkpoint, const ModelSpec& model,
                           const LoadOptions& options);

  // For work that takes a model a part at a time. The other parts stay empty.
  static ModelWeights load_ends(Backend& backend, const Checkpoint& checkpoint, const ModelSpec& model,
                                const LoadOptions& options);
  static ModelWeights load_layer(Backend& backend, const Checkpoint& checkpoint, const ModelSpec& model,
                                 int64_t index, const LoadOptions& options);

  const Weight* token_embedding = nullptr;
  const Weight* position_embedding = nullptr;
  const Weight* type_embedding = nullptr;
  Norm embedding_norm;
  std::vector<LayerWeights> layers;
  Norm final_norm;
  Norm head_norm;                ///< the final norm, times the logits' scale and over their soft cap
  const Weight* head = nullptr;  ///< if the model `has_head`

  bool int4 = false;
  int64_t bytes_per_step = 0;

  // What the pointers above point to.
  std::vector<std::unique_ptr<Weight>> matrices;
  std::vector<Buffer> vectors;
};

/// The type that was asked for if the device has it, or else the default.
DType choose_dtype(std::optional<DType> wanted, const ModelSpec& model, const DeviceInfo& device);

/// Copies floats to a back end's device, and waits for them to arrive.
Buffer upload(Backend& backend, Stream& stream, std::span<const float> values);

}  // namespace tercel
