#include "models/arranger.h"

#include <numeric>

#include "checkpoint/quantize.h"
#include "checkpoint/rearrange.h"
#include "core/check.h"
#include "core/codes.h"

namespace tercel {
namespace {

/// Puts each gate before its partner. Pair i is stored pair `pairs[i]`, unless that is empty.
Order gate_order(int64_t hidden, bool is_interleaved = false, std::span<const int32_t> pairs = {}) {
  Order order(2 * hidden);
  for (int32_t i = 0; i < 2 * hidden; ++i) {
    const int32_t pair = pairs.empty() ? i / 2 : pairs[i / 2];
    order[i] = is_interleaved ? 2 * pair + i % 2 : pair + i % 2 * static_cast<int32_t>(hidden);
  }
  return order;
}

}  // namespace

/// Stored matrices, and which of their outputs make up a fused one.
struct Arranger::Parts {
  /// Appends the outputs of a projection whose parts were read last.
  void select(const ProjectionSpec& projection, const Order& order) {
    std::vector<OutputSource> stored;
    for (auto part = static_cast<int32_t>(matrices.size() - projection.parts.size());
         const auto& [name, outputs] : projection.parts) {
      for (int32_t i = 0; i < outputs; ++i) stored.push_back({part, i});
      ++part;
    }
    for (size_t i = 0; i < stored.size(); ++i) sources.push_back(stored[order.empty() ? i : order[i]]);
  }

  /// Likewise for an expert, with its padding. Experts cannot share an order of inputs, so this removes the
  /// expert's from its matrices, and returns it.
  std::vector<int32_t> select_expert(const ProjectionSpec& projection, const Order& order) {
    select(projection, order);
    sources.resize(ExpertMatrices::stride_for(std::ssize(sources)), sources.back());
    const std::span own = std::span(matrices).last(projection.parts.size());
    const auto require_like = [&](const HostMatrix& other) {
      require<CheckpointError>(have_same_format(own.back(), other),
                               "{} is not quantized like the rest of its layer's experts: Tercel needs one "
                               "format for all their gates and up projections, and one for all their outputs",
                               projection.parts.back().name);
    };
    require_like(own.front());
    std::vector<int32_t> inputs;
    for (HostMatrix& matrix : own) {
      if (auto* quantized = std::get_if<QuantizedMatrix>(&matrix))
        inputs = std::exchange(quantized->order, {});
    }
    require_like(matrices.front());
    return inputs;
  }

  Arranged join() const {
    Arranged joined{stack_outputs(matrices, sources)};
    for (size_t i = 0; !biases.empty() && i < sources.size(); ++i)
      joined.bias.push_back(biases[sources[i].part][sources[i].output]);
    return joined;
  }

  std::vector<HostMatrix> matrices;
  std::vector<std::vector<float>> biases;  ///< empty, or one for each matrix
  std::vector<OutputSource> sources;
};

Order rotary_order(const AttentionSpec& attention, const ModelSpec& model, int64_t heads, int64_t outputs) {
  if (!attention.rotary) return {};
  const int32_t size = attention.heads.head_size;
  const int32_t rotated = model.rotaries[*attention.rotary].size();
  Order order(outputs);
  for (int32_t i = 0; i < outputs; ++i) {
    const int32_t channel = i % size;
    order[i] =
        i / size < heads && channel < rotated ? i - channel + channel / 2 + channel % 2 * (rotated / 2) : i;
  }
  return order;
}

ArrangedLayer Arranger::layer(size_t index) const {
  const LayerSpec& layer = model_.layers[index];
  const AttentionSpec& attention = layer.attention;
  const MlpSpec& mlp = layer.mlp;
  const int64_t rotated_heads = attention.heads.query_heads + attention.heads.kv_heads;
  const Order qkv_order = rotary_order(attention, model_, rotated_heads, attention.qkv.outputs());
  const Order mlp_order = mlp.is_gated && !mlp.has_separate_gate ? gate_order(mlp.output.inputs) : Order();
  ArrangedLayer arranged;
  arranged.qkv = arrange(attention.qkv, model_.has_interleaved_rotary ? Order() : qkv_order);
  arranged.attention_output = arrange(attention.output);
  arranged.mlp_input = arrange(mlp.input, mlp_order);
  arranged.mlp_output = arrange(mlp.output);
  arranged.mlp_gate = arrange(mlp.output_gate);
  if (layer.experts) arranged.experts = arrange(*layer.experts);
  for (const Adapter& adapter : options_.adapters) {
    arranged.qkv.changes.push_back(adapter.change_to(index, 0, qkv_order));
    arranged.attention_output.changes.push_back(adapter.change_to(index, 1, {}));
    if (!mlp) continue;
    arranged.mlp_input.changes.push_back(adapter.change_to(index, 2, mlp_order));
    arranged.mlp_output.changes.push_back(adapter.change_to(index, 3, {}));
  }
  return arranged;
}

Arranged Arranger::input_of(const ExpertsSpec& experts, int32_t expert) const {
  return arrange(experts.input_of(expert), gate_order(experts.hidden, experts.layout().is_interleaved));
}

HostMatrix Arranger::read(const std::string& name, int64_t outputs, const ProjectionSpec& projection) const {
  const bool may_round = projection.role != ProjectionSpec::Role::gate;
  if (options_.replacements && may_round) return options_.replacements->at(name);
  HostMatrix matrix = checkpoint_.matrix(name, outputs, projection.inputs, projection.is_transposed);
  const bool wants_fp8 = options_.fp8_activations == Fp8Activations::all_quantized;
  if (const auto* dense = std::get_if<DenseMatrix>(&matrix);
      dense && may_round && options_.quantize != Quantization::none) {
    matrix = options_.quantize == Quantization::fp8
                 ? quantize_fp8(*dense)
                 : quantize(*dense, wants_fp8 ? InputRounding::kGroup : LoadOptions::kGroupSize);
  }
  settle_rounding(name, projection, matrix);
  return matrix;
}

void Arranger::settle_rounding(const std::string& name, const ProjectionSpec& projection,
                               HostMatrix& matrix) const {
  auto* quantized = std::get_if<QuantizedMatrix>(&matrix);
  const bool is_plain = projection.role == ProjectionSpec::Role::plain;
  if (quantized && (options_.fp8_activations == Fp8Activations::none || !is_plain)) quantized->rounding = {};
  if (options_.fp8_activations != Fp8Activations::all_quantized || quantization_of(matrix).empty()) return;
  require(is_plain, "activation_dtype fp8 does not apply to a mixture of experts, and {} is part of one",
          name);
  require(quantized && takes_fp8_inputs(*quantized),
          "activation_dtype fp8 needs int4 or FP8 weights in groups of a multiple of 128, and {} is {}{}",
          name, quantization_of(matrix),
          quantized ? fmt::format(" in groups of {}", quantized->group_size) : "");
  if (quantized->rounding.scale == InputRounding::Scale::none)
    quantized->rounding = {InputRounding::Scale::token};
}

void Arranger::read(const ProjectionSpec& projection, Parts& parts) const {
  for (const auto& [part, outputs] : projection.parts) {
    const std::string name = model_.naming.prefix + part;
    parts.matrices.push_back(read(name, outputs, projection));
    if (projection.has_bias) parts.biases.push_back(checkpoint_.tensors().floats(name + ".bias", {outputs}));
  }
}

Arranged Arranger::arrange(const ProjectionSpec& projection, const Order& order) const {
  Parts parts;
  read(projection, parts);
  if (parts.matrices.size() <= 1 && order.empty())
    return {std::move(parts.matrices), parts.biases.empty() ? std::vector<float>() : parts.biases[0]};
  parts.select(projection, order);
  return parts.join();
}

/// An expert makes its hidden values in the order in which its output projection wants them, so only its
/// first projection has inputs to reorder.
ArrangedExperts Arranger::arrange(const ExpertsSpec& experts) const {
  ArrangedExperts arranged{arrange(experts.router())};
  std::vector<std::vector<int32_t>> hidden_orders;
  Parts parts;
  for (int32_t expert = 0; expert < experts.routing.experts; ++expert) {
    read(experts.output_of(expert), parts);
    hidden_orders.push_back(parts.select_expert(experts.output_of(expert), {}));
  }
  arranged.down = std::exchange(parts, {}).join();

  Order unordered(experts.width);
  std::iota(unordered.begin(), unordered.end(), 0);
  bool reorders = false;
  for (int32_t expert = 0; expert < experts.routing.experts; ++expert) {
    read(experts.input_of(expert), parts);
    const Order pairs = gate_order(experts.hidden, experts.layout().is_interleaved, hidden_orders[expert]);
    const std::vector<int32_t> inputs = parts.select_expert(experts.input_of(expert), pairs);
    reorders |= !inputs.empty();
    std::ranges::copy(inputs.empty() ? unordered : inputs, std::back_inserter(arranged.orders));
  }
  if (!reorders) arranged.orders.clear();
  arranged.up = parts.join();
  return arranged;
}

}  // namespace tercel
