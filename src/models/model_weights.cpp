#include "models/model_weights.h"

#include <deque>
#include <future>

#include "checkpoint/quantize.h"
#include "checkpoint/rearrange.h"
#include "core/check.h"
#include "core/host.h"
#include "models/stored_model.h"

namespace tercel {
namespace {

/// Of `Quantization::int4`. Rounding to nearest loses noticeably less at 64 than at the usual 128.
constexpr int64_t kGroupSize = 64;
constexpr int kMostThreads = 8;

using Order = std::vector<OutputSource>;  ///< empty to leave a projection as it is

/// Where a head's channel comes from, if its two halves are to alternate.
int32_t alternate_halves(int32_t channel, int32_t size) { return channel / 2 + channel % 2 * (size / 2); }

Order qkv_order(const ProjectionNames& qkv, const Architecture& model) {
  constexpr int32_t kValues = 2;
  const int32_t size = model.heads.head_size;
  Order order;
  for (int32_t part = 0; qkv.parts.size() > 1 && part < std::ssize(qkv.parts); ++part) {
    const bool rotates = model.rotary.size() > 0 && part != kValues;
    for (int32_t i = 0; i < qkv.parts[part].outputs; ++i) {
      order.push_back({part, rotates ? i / size * size + alternate_halves(i % size, size) : i});
    }
  }
  return order;
}

Order gate_order(const ProjectionNames& mlp) {
  Order order;
  for (int32_t i = 0; mlp.parts.size() == 2 && i < 2 * mlp.parts[0].outputs; ++i)
    order.push_back({i % 2, i / 2});
  return order;
}

/// A projection's parts, joined.
struct Arranged {
  HostMatrix matrix;
  std::vector<float> bias;  ///< empty if there is none
};

class Loader {
 public:
  Loader(Backend& backend, const Checkpoint& checkpoint, const Architecture& model,
         const LoadOptions& options)
      : backend_(backend),
        stream_(backend.create_stream()),
        checkpoint_(checkpoint),
        tensors_(checkpoint.tensors()),
        model_(model),
        options_(options) {}

  ModelWeights take() { return std::move(weights_); }

  void load_all() {
    require_memory();
    // Arranging a layer takes far longer than sending it to a GPU, so other threads work ahead.
    const size_t lead = backend_.info().is_host ? 0 : std::min(available_processors(), kMostThreads);
    std::deque<std::future<Matrices>> coming;
    auto next = model_.layers.begin();
    const auto work_ahead = [&] {
      for (; coming.size() <= lead && next != model_.layers.end(); ++next)
        coming.push_back(std::async(lead > 0 ? std::launch::async : std::launch::deferred,
                                    [this, next] { return arrange(*next); }));
    };
    work_ahead();
    load_ends();
    for (const LayerArchitecture& layer : model_.layers) {
      report_progress(static_cast<double>(weights_.layers.size() + 1) /
                      static_cast<double>(model_.layers.size() + 1));
      load_layer(layer, coming.front().get());
      coming.pop_front();
      work_ahead();
    }
    report_progress(1);
  }

  void load_ends() {
    const DenseMatrix tokens = table(model_.token_table(), model_.vocabulary);
    weights_.token_embedding = keep(tokens);
    if (!model_.position_embedding.empty()) {
      weights_.position_embedding = keep(table(model_.prefix + model_.position_embedding, model_.positions));
    }
    if (!model_.type_embedding.empty())
      weights_.type_embedding = keep(table(model_.prefix + model_.type_embedding, model_.token_types));
    weights_.embedding_norm = norm(model_.embedding_norm);
    weights_.final_norm = norm(model_.final_norm);
    if (model_.is_encoder) return;

    const bool tied = model_.head.empty();
    HostMatrix head = tied ? tokens : checkpoint_.matrix(model_.head, model_.vocabulary, model_.width);
    if (const auto* dense = std::get_if<DenseMatrix>(&head); dense && rounds_head())
      head = quantize(*dense, kGroupSize);
    weights_.head = tied && !rounds_head() ? weights_.token_embedding : keep(head);
    weights_.bytes_per_step += stored_bytes(head);
  }

  using Matrices = std::array<Arranged, 4>;

  /// Changes nothing, so any thread may call it.
  Matrices arrange(const LayerArchitecture& layer) const {
    return {arrange(layer.qkv, qkv_order(layer.qkv, model_)), arrange(layer.attention_output, {}),
            arrange(layer.mlp_input, gate_order(layer.mlp_input)), arrange(layer.mlp_output, {})};
  }

  void load_layer(const LayerArchitecture& layer, const Matrices& matrices) {
    weights_.layers.push_back({
        .attention_norm = norm(layer.attention_norm),
        .qkv = keep(matrices[0]),
        .query_norm = head_norm(layer.query_norm),
        .key_norm = head_norm(layer.key_norm),
        .attention_output = keep(matrices[1]),
        .mlp_norm = norm(layer.mlp_norm),
        .mlp_input = keep(matrices[2]),
        .mlp_output = keep(matrices[3]),
    });
  }

 private:
  bool rounds_layers() const { return options_.quantize != Quantization::none; }
  bool rounds_head() const { return options_.quantize == Quantization::int4_all; }

  void report_progress(double share) const {
    if (options_.on_progress) options_.on_progress(share);
  }

  /// Refuses early. On the host, running out would end the process with no message at all.
  void require_memory() const {
    const bool keeps_type = backend_.info().is_host;
    double needed = 0;
    const auto count = [&](const std::string& layer, bool quantized) {
      if (const StoredTensor* codes = find_codes(tensors_, layer)) needed += static_cast<double>(codes->size);
      if (!tensors_.has(layer + ".weight")) return;
      const StoredTensor& tensor = tensors_.at(layer + ".weight");
      const double stored = tensor.type == "F32" ? 4 : 2;
      needed += static_cast<double>(tensor.size) / stored * (quantized ? 0.5 : keeps_type ? stored : 2);
    };
    count(model_.token_table(), false);
    count(model_.head, rounds_head());
    if (model_.head.empty() && rounds_head()) count(model_.token_table(), true);
    for (const LayerArchitecture& layer : model_.layers) {
      for (const auto* names : layer.projections()) {
        for (const auto& part : names->parts) count(model_.prefix + part.name, rounds_layers());
      }
    }
    const auto bytes = static_cast<size_t>(needed);
    const size_t free = backend_.free_memory();
    require<OutOfMemory>(bytes <= free, "out of memory: the weights need {}, and {} has {} free",
                         format_bytes(bytes), backend_.info().backend, format_bytes(free));
  }

  const Weight* keep(const HostMatrix& matrix) try {
    return weights_.matrices.emplace_back(backend_.pack(matrix, options_.dtype)).get();
  } catch (const InvalidArgument& error) {
    throw CheckpointError(error.what());
  }

  const float* keep(const std::vector<float>& values) {
    return weights_.vectors.emplace_back(upload(backend_, *stream_, values)).data<float>();
  }

  DenseMatrix table(const std::string& name, int64_t rows) const {
    return tensors_.matrix(name + ".weight", rows, model_.width);
  }

  Norm norm(const std::string& name) {
    if (name.empty()) return {};
    const auto [weight, bias] = norm_tensors(tensors_, model_.prefix + name);
    const auto vector = [&](const std::string& tensor) {
      return keep(tensors_.floats(tensor, {model_.width}));
    };
    return {model_.norm, vector(weight), model_.norm == Norm::Kind::layer ? vector(bias) : nullptr,
            model_.norm_epsilon};
  }

  Norm head_norm(const std::string& name) {
    if (name.empty()) return {};
    const int32_t size = model_.heads.head_size;
    const std::vector<float> stored = tensors_.floats(model_.prefix + name + ".weight", {size});
    std::vector<float> weight(size);
    for (int32_t c = 0; c < size; ++c) weight[c] = stored[alternate_halves(c, size)];
    return {model_.norm, keep(weight), nullptr, model_.norm_epsilon};
  }

  HostMatrix read(const std::string& name, int64_t outputs, int64_t inputs) const {
    if (options_.replacements) return options_.replacements->at(name);
    HostMatrix matrix = checkpoint_.matrix(name, outputs, inputs, model_.transposed);
    const auto* dense = std::get_if<DenseMatrix>(&matrix);
    return dense && rounds_layers() ? quantize(*dense, kGroupSize) : std::move(matrix);
  }

  Arranged arrange(const ProjectionNames& names, const Order& order) const {
    std::vector<HostMatrix> parts;
    std::vector<std::vector<float>> biases;
    for (const auto& [name, outputs] : names.parts) {
      parts.push_back(read(model_.prefix + name, outputs, names.inputs));
      biases.push_back(names.has_bias ? tensors_.floats(model_.prefix + name + ".bias", {outputs})
                                      : std::vector<float>{});
    }
    if (order.empty()) return {std::move(parts[0]), std::move(biases[0])};

    Arranged joined{select_outputs(parts, order)};
    if (!names.has_bias) return joined;
    for (const auto [part, output] : order) joined.bias.push_back(biases[part][output]);
    return joined;
  }

  Projection keep(const Arranged& arranged) {
    weights_.int4 |= std::holds_alternative<Int4Matrix>(arranged.matrix);
    weights_.bytes_per_step += stored_bytes(arranged.matrix);
    return {keep(arranged.matrix), arranged.bias.empty() ? nullptr : keep(arranged.bias)};
  }

  Backend& backend_;
  std::unique_ptr<Stream> stream_;
  const Checkpoint& checkpoint_;
  const Tensors& tensors_;
  const Architecture& model_;
  const LoadOptions& options_;
  ModelWeights weights_;
};

}  // namespace

ModelWeights ModelWeights::load(Backend& backend, const Checkpoint& checkpoint, const Architecture& model,
                                const LoadOptions& options) {
  Loader loader(backend, checkpoint, model, options);
  loader.load_all();
  return loader.take();
}

ModelWeights ModelWeights::load_ends(Backend& backend, const Checkpoint& checkpoint,
                                     const Architecture& model, const LoadOptions& options) {
  Loader loader(backend, checkpoint, model, options);
  loader.load_ends();
  return loader.take();
}

ModelWeights ModelWeights::load_layer(Backend& backend, const Checkpoint& checkpoint,
                                      const Architecture& model, int64_t index, const LoadOptions& options) {
  Loader loader(backend, checkpoint, model, options);
  loader.load_layer(model.layers[index], loader.arrange(model.layers[index]));
  return loader.take();
}

DType choose_dtype(std::optional<DType> wanted, const Architecture& model, const DeviceInfo& device) {
  // The host sums in float32 and only stores in this type, so float16's extra bits cost it nothing.
  if (device.is_host) return wanted.value_or(model.dtype == DType::float32 ? DType::float32 : DType::float16);
  require(wanted != DType::float32, "{} computes in float16 or bfloat16: float32 needs the cpu",
          device.backend);
  return wanted.value_or(model.dtype == DType::bfloat16 ? DType::bfloat16 : DType::float16);
}

Buffer upload(Backend& backend, Stream& stream, std::span<const float> values) {
  Buffer buffer = backend.allocate(values.size_bytes());
  stream.copy(buffer.data(), values.data(), values.size_bytes());
  stream.synchronize();
  return buffer;
}

}  // namespace tercel
