#include "models/model_weights.h"

#include <deque>
#include <future>

#include "checkpoint/quantize.h"
#include "checkpoint/rearrange.h"
#include "core/blocks.h"
#include "core/check.h"
#include "core/codes.h"
#include "core/float16.h"
#include "core/host.h"
#include "models/stored_model.h"

namespace tercel {
namespace {

/// The group size for quantizing at load time. Rounding to nearest loses noticeably less at 64 than at the
/// usual 128.
constexpr int64_t kGroupSize = 64;
constexpr int kMostThreads = 8;

/// A permutation of a projection's outputs: output i is stored output `order[i]`. An empty one is the
/// identity.
using Order = std::vector<int32_t>;

/// Interleaves the two halves of the rotated channels, in the first `heads` heads among the `outputs`.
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

Order gate_order(const MlpSpec& mlp) {
  Order order(mlp.is_gated && !mlp.has_separate_gate ? mlp.input.outputs() : 0);
  const auto gates = static_cast<int32_t>(order.size() / 2);
  for (int32_t i = 0; i < 2 * gates; ++i) order[i] = i / 2 + i % 2 * gates;
  return order;
}

std::vector<OutputSource> sources_of(const ProjectionSpec& projection, const Order& order) {
  std::vector<OutputSource> stored;
  for (int32_t part = 0; part < std::ssize(projection.parts); ++part) {
    for (int32_t i = 0; i < projection.parts[part].outputs; ++i) stored.push_back({part, i});
  }
  std::vector<OutputSource> sources = stored;
  for (size_t i = 0; i < order.size(); ++i) sources[i] = stored[order[i]];
  return sources;
}

/// A projection's parts, fused into as few matrices as their formats allow.
struct Arranged {
  std::vector<HostMatrix> stack;
  std::vector<float> bias;             ///< empty if there is none
  std::vector<LowRankMatrix> changes;  ///< one for each adapter
};

class Loader {
 public:
  Loader(Backend& backend, const Checkpoint& checkpoint, const ModelSpec& model, const LoadOptions& options)
      : backend_(backend),
        stream_(backend.create_stream()),
        checkpoint_(checkpoint),
        tensors_(checkpoint.tensors()),
        model_(model),
        options_(options) {
    weights_.adapters = std::ssize(options.adapters);
  }

  ModelWeights take() {
    if (!bytes_by_quantization_.empty())
      weights_.quantization = std::ranges::max_element(bytes_by_quantization_, {}, [](const auto& entry) {
                                return entry.second;
                              })->first;
    return std::move(weights_);
  }

  void load_all() {
    require_memory();
    // Arranging a layer takes far longer than sending it to a GPU, so other threads work ahead.
    const size_t lead =
        backend_.info().shares_host_memory ? 0 : std::min(available_processors(), kMostThreads);
    std::deque<std::future<Matrices>> coming;
    auto next = model_.layers.begin();
    const auto work_ahead = [&] {
      for (; coming.size() <= lead && next != model_.layers.end(); ++next)
        coming.push_back(std::async(lead > 0 ? std::launch::async : std::launch::deferred,
                                    [this, next] { return arrange(*next); }));
    };
    work_ahead();
    load_ends();
    for (const LayerSpec& layer : model_.layers) {
      report_progress(static_cast<double>(weights_.layers.size() + 1) /
                      static_cast<double>(model_.layers.size() + 1));
      load_layer(layer, coming.front().get());
      coming.pop_front();
      work_ahead();
    }
    report_progress(1);
  }

  void load_ends() {
    const HostMatrix tokens =
        tensors_.matrix_or_blocks(model_.token_table() + ".weight", model_.vocabulary, model_.width);
    weights_.token_embedding = keep(tokens);
    weights_.position_embedding = table(model_.position_embedding, model_.positions);
    weights_.type_embedding = table(model_.type_embedding, model_.token_types);
    weights_.embedding_norm = norm(model_.embedding_norm);
    weights_.final_norm = norm(model_.final_norm);
    if (!model_.relative_bias.name.empty()) relative_bias_ = keep(relative_biases());
    if (!model_.has_head) return;

    weights_.head_norm = norm(model_.final_norm, {},
                              model_.logit_scale / (model_.logit_softcap > 0 ? model_.logit_softcap : 1));
    HostMatrix head =
        model_.is_tied ? tokens : checkpoint_.matrix(model_.naming.head, model_.vocabulary, model_.width);
    const bool rounds = rounds_head() && std::holds_alternative<DenseMatrix>(head);
    if (rounds) head = quantize(std::get<DenseMatrix>(head), kGroupSize);
    weights_.head = model_.is_tied && !rounds ? weights_.token_embedding : keep(head);
    weights_.bytes_per_step += stored_bytes(head);
  }

  /// A layer's fused and permuted matrices on the host, which are the slow part of loading it.
  struct Matrices {
    Arranged qkv, attention_output, mlp_input, mlp_output;
  };

  /// Writes no member, so any thread may call it.
  Matrices arrange(const LayerSpec& layer) const {
    const AttentionSpec& attention = layer.attention;
    const int64_t rotated_heads = attention.heads.query_heads + attention.heads.kv_heads;
    const Order qkv_order = rotary_order(attention, model_, rotated_heads, attention.qkv.outputs());
    const Order mlp_order = gate_order(layer.mlp);
    Matrices matrices{arrange(attention.qkv, model_.has_interleaved_rotary ? Order() : qkv_order),
                      arrange(attention.output, {}), arrange(layer.mlp.input, mlp_order),
                      arrange(layer.mlp.output, {})};
    const auto index = static_cast<size_t>(&layer - model_.layers.data());
    for (const Adapter& adapter : options_.adapters) {
      matrices.qkv.changes.push_back(adapter.change_to(index, 0, qkv_order));
      matrices.attention_output.changes.push_back(adapter.change_to(index, 1, {}));
      matrices.mlp_input.changes.push_back(adapter.change_to(index, 2, mlp_order));
      matrices.mlp_output.changes.push_back(adapter.change_to(index, 3, {}));
    }
    return matrices;
  }

  void load_layer(const LayerSpec& layer, const Matrices& matrices) {
    const auto around = [&](const NormPlacement& norms) {
      return PlacedNorms{norm(norms.input), norm(norms.output), norm(norms.sum)};
    };
    const auto over_heads = [&](const NormSpec& spec) {
      return norm(spec, rotary_order(layer.attention, model_, kUnbounded, spec.width));
    };
    weights_.layers.push_back({
        .attention_norms = around(layer.attention_norms),
        .attention = {.qkv = keep(matrices.qkv),
                      .query_norm = over_heads(layer.attention.query_norm),
                      .key_norm = over_heads(layer.attention.key_norm),
                      .output = keep(matrices.attention_output),
                      .relative_bias = relative_bias_,
                      .cache_scales = cache_scales(layer.attention)},
        .mlp_norms = around(layer.mlp_norms),
        .mlp = {.input = keep(matrices.mlp_input), .output = keep(matrices.mlp_output)},
    });
  }

 private:
  bool rounds_layers() const { return options_.quantize != Quantization::none; }
  bool rounds_head() const { return options_.quantize == Quantization::int4_all; }

  void report_progress(double share) const {
    if (options_.on_progress) options_.on_progress(share);
  }

  /// Checks up front that the weights fit. On the host, the OOM killer would end the process with no message.
  void require_memory() const {
    const bool keeps_type = backend_.info().has_float32;
    const double rounded_bytes = options_.quantize == Quantization::fp8 ? 1 : 0.5;
    double needed = 0;
    const auto count = [&](const std::string& layer, bool quantized) {
      const StoredTensor* codes = find_codes(tensors_, layer);
      if (codes) needed += static_cast<double>(codes->size);
      if (codes || !tensors_.has(layer + ".weight")) return;
      const StoredTensor& tensor = tensors_.at(layer + ".weight");
      if (block_type_named(tensor.type)) {
        needed += static_cast<double>(tensor.size);
        return;
      }
      const double stored = tensor.type == "F32" ? 4 : 2;
      needed += static_cast<double>(tensor.size) / stored *
                (quantized    ? rounded_bytes
                 : keeps_type ? stored
                              : 2);
    };
    count(model_.token_table(), false);
    if (model_.has_head && (!model_.is_tied || rounds_head()))
      count(model_.is_tied ? model_.token_table() : model_.naming.head, rounds_head());
    for (const ProjectionSpec* projection : model_.projections()) {
      for (const auto& part : projection->parts) count(model_.naming.prefix + part.name, rounds_layers());
    }
    const auto bytes = static_cast<size_t>(needed);
    const size_t free = backend_.free_memory();
    require<OutOfMemory>(bytes <= free, "out of memory: the weights need {}, and {} has {} free",
                         format_bytes(bytes), backend_.info().backend, format_bytes(free));
  }

  const Weight* keep(const HostMatrix& matrix) { return keep_stacked({&matrix, 1}); }

  const Weight* keep_stacked(std::span<const HostMatrix> stack) try {
    return weights_.matrices.emplace_back(backend_.pack_stacked(stack, options_.dtype)).get();
  } catch (const InvalidArgument& error) {
    throw CheckpointError(error.what());
  }

  const float* keep(const std::vector<float>& values) {
    return weights_.vectors.emplace_back(upload(backend_, *stream_, values)).data<float>();
  }

  const Weight* table(const std::string& name, int64_t rows) {
    if (name.empty()) return nullptr;
    return keep(tensors_.matrix(model_.naming.prefix + name + ".weight", rows, model_.width));
  }

  /// As in `AttentionWeights::relative_bias`.
  std::vector<float> relative_biases() const {
    const auto& [name, buckets, bucket_of] = model_.relative_bias;
    const int64_t heads = model_.layers[0].attention.heads.query_heads;
    const auto stored = tensors_.floats(model_.naming.prefix + name + ".weight", {buckets, heads});
    std::vector<float> biases;
    for (int64_t head = 0; head < heads; ++head) {
      for (int32_t offset = 1 - model_.positions; offset < model_.positions; ++offset)
        biases.push_back(stored[bucket_of(offset) * heads + head]);
    }
    return biases;
  }

  /// A GPU multiplies by a scale in 16 bits, so it must be rounded before anything is divided by it.
  CacheScales cache_scales(const AttentionSpec& attention) const {
    if (!options_.has_fp8_cache) return {};
    const CacheScales stored =
        CacheScales::read(tensors_, model_.naming.prefix + attention.output.parts[0].name);
    return {static_cast<float>(BFloat16(stored.keys)), static_cast<float>(BFloat16(stored.values))};
  }

  Norm norm(const NormSpec& spec, const Order& order = {}, double gain = 1) {
    if (!spec) return {};
    return load_norm(backend_, *stream_, tensors_, spec.named(model_.naming.prefix + spec.name),
                     weights_.vectors, order, gain);
  }

  HostMatrix read(const std::string& name, int64_t outputs, int64_t inputs) const {
    if (options_.replacements) return options_.replacements->at(name);
    HostMatrix matrix = checkpoint_.matrix(name, outputs, inputs, model_.transposed);
    const bool wants_fp8 = options_.fp8_activations == Fp8Activations::all_quantized;
    if (const auto* dense = std::get_if<DenseMatrix>(&matrix); dense && rounds_layers()) {
      matrix = options_.quantize == Quantization::fp8
                   ? quantize_fp8(*dense)
                   : quantize(*dense, wants_fp8 ? InputRounding::kGroup : kGroupSize);
    }
    settle_rounding(name, matrix);
    return matrix;
  }

  void settle_rounding(const std::string& name, HostMatrix& matrix) const {
    auto* quantized = std::get_if<QuantizedMatrix>(&matrix);
    if (quantized && options_.fp8_activations == Fp8Activations::none) quantized->rounding = {};
    if (options_.fp8_activations != Fp8Activations::all_quantized || quantization_of(matrix).empty()) return;
    require(quantized && takes_fp8_inputs(*quantized),
            "activation_dtype fp8 needs int4 or FP8 weights in groups of a multiple of 128, and {} is {}{}",
            name, quantization_of(matrix),
            quantized ? fmt::format(" in groups of {}", quantized->group_size) : "");
    if (quantized->rounding.scale == InputRounding::Scale::none)
      quantized->rounding = {InputRounding::Scale::token};
  }

  Arranged arrange(const ProjectionSpec& projection, const Order& order) const {
    std::vector<HostMatrix> parts;
    std::vector<std::vector<float>> biases;
    for (const auto& [part, outputs] : projection.parts) {
      const std::string name = model_.naming.prefix + part;
      parts.push_back(read(name, outputs, projection.inputs));
      biases.push_back(projection.has_bias ? tensors_.floats(name + ".bias", {outputs})
                                           : std::vector<float>{});
    }
    if (parts.size() == 1 && order.empty()) return {std::move(parts), std::move(biases[0])};

    const std::vector<OutputSource> sources = sources_of(projection, order);
    Arranged joined{stack_outputs(parts, sources)};
    if (!projection.has_bias) return joined;
    for (const auto [part, output] : sources) joined.bias.push_back(biases[part][output]);
    return joined;
  }

  Projection keep(const Arranged& arranged) {
    for (const HostMatrix& matrix : arranged.stack) {
      weights_.bytes_per_step += stored_bytes(matrix);
      if (const auto* quantized = std::get_if<QuantizedMatrix>(&matrix))
        weights_.rounds_inputs |= quantized->rounding.scale != InputRounding::Scale::none;
      if (!quantization_of(matrix).empty())
        bytes_by_quantization_[quantization_of(matrix)] += stored_bytes(matrix);
    }
    return {keep_stacked(arranged.stack), arranged.bias.empty() ? nullptr : keep(arranged.bias),
            keep(arranged.changes)};
  }

  const Weight* keep(const std::vector<LowRankMatrix>& changes) {
    if (std::ranges::none_of(changes, &LowRankMatrix::rank)) return nullptr;
    for (const LowRankMatrix& change : changes)
      weights_.adapter_rank = std::max(weights_.adapter_rank, change.rank());
    return weights_.matrices.emplace_back(backend_.pack_adapters(changes, options_.dtype)).get();
  }

  Backend& backend_;
  std::unique_ptr<Stream> stream_;
  const Checkpoint& checkpoint_;
  const Tensors& tensors_;
  const ModelSpec& model_;
  const LoadOptions& options_;
  ModelWeights weights_;
  std::map<std::string_view, int64_t> bytes_by_quantization_;  ///< of the layers
  const float* relative_bias_ = nullptr;
};

}  // namespace

ModelWeights ModelWeights::load(Backend& backend, const Checkpoint& checkpoint, const ModelSpec& model,
                                const LoadOptions& options) {
  Loader loader(backend, checkpoint, model, options);
  loader.load_all();
  return loader.take();
}

ModelWeights ModelWeights::load_ends(Backend& backend, const Checkpoint& checkpoint, const ModelSpec& model,
                                     const LoadOptions& options) {
  Loader loader(backend, checkpoint, model, options);
  loader.load_ends();
  return loader.take();
}

ModelWeights ModelWeights::load_layer(Backend& backend, const Checkpoint& checkpoint, const ModelSpec& model,
                                      int64_t index, const LoadOptions& options) {
  Loader loader(backend, checkpoint, model, options);
  loader.load_layer(model.layers[index], loader.arrange(model.layers[index]));
  return loader.take();
}

DType choose_dtype(std::optional<DType> wanted, const ModelSpec& model, const DeviceInfo& device) {
  require(wanted != DType::float8, "the dtype cannot be float8: fp8_cache asks for such a cache");
  // The host sums in float32 and only stores in this type, so float16's extra bits cost it nothing.
  if (device.has_float32)
    return wanted.value_or(model.dtype == DType::float32 ? DType::float32 : DType::float16);
  require(wanted != DType::float32, "{} computes in float16 or bfloat16: float32 needs the cpu",
          device.backend);
  const bool needs_range = model.dtype == DType::bfloat16 || model.overflows_float16;
  return wanted.value_or(needs_range ? DType::bfloat16 : DType::float16);
}

Norm load_norm(Backend& backend, Stream& stream, const Tensors& tensors, const NormSpec& spec,
               std::vector<Buffer>& owner, std::span<const int32_t> order, double gain) {
  const auto vector = [&](const std::string& tensor, double offset) {
    const std::vector<float> stored = tensors.floats(tensor, {spec.width});
    std::vector<float> values(stored.size());
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<float>(gain * (offset + stored[order.empty() ? i : order[i]]));
    return owner.emplace_back(upload(backend, stream, values)).data<float>();
  };
  const auto [weight, bias] = norm_tensors(tensors, spec.name);
  return {spec.kind, vector(weight, spec.offset), spec.has_bias ? vector(bias, 0) : nullptr, spec.epsilon};
}

Buffer upload(Backend& backend, Stream& stream, std::span<const float> values) {
  Buffer buffer = backend.allocate(values.size_bytes());
  stream.copy(buffer.data(), values.data(), values.size_bytes());
  stream.synchronize();
  return buffer;
}

}  // namespace tercel
