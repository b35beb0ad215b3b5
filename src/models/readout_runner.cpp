#include "models/readout_runner.h"

#include <cmath>
#include <utility>

#include "checkpoint/quantize.h"
#include "core/float16.h"

namespace tercel {
namespace {

constexpr int64_t kAlignment = 64;  // so that no two rows of results share a line of the cache

/// The single row that gives a token margin, so that the rest of the head need not be loaded or multiplied.
DenseMatrix margin_row(const Checkpoint& checkpoint, const ModelSpec& model,
                       const std::vector<int32_t>& tokens) {
  const HostMatrix stored = checkpoint.matrix(model.is_tied ? model.token_table() : model.naming.head,
                                              model.vocabulary, model.width);
  const auto* rounded = std::get_if<Int4Matrix>(&stored);
  const DenseMatrix head = rounded ? dequantize(*rounded) : std::get<DenseMatrix>(stored);

  const auto margin = std::make_shared<std::vector<float>>(model.width);
  std::vector<float> row(model.width);
  for (auto factor = static_cast<float>(model.logit_scale); const int32_t token : tokens) {
    widen(head.values.get(), head.dtype, token * head.inputs, head.inputs, row.data());
    for (size_t i = 0; i < row.size(); ++i) (*margin)[i] += factor * row[i];
    factor = -factor;
  }
  return {1, model.width, DType::float32, {margin, std::as_bytes(std::span(*margin)).data()}};
}

}  // namespace

ReadoutRunner::ReadoutRunner(Backend& backend, const Checkpoint& checkpoint, const ModelSpec& model,
                             const ModelWeights& weights, const Readout& readout, DType dtype,
                             int64_t sequences, int64_t tokens)
    : backend_(backend),
      pooling_(readout.pooling),
      pooled_(backend, DType::float32, pooling_.empty() ? 0 : sequences, readout.pooled_width(model)),
      width_(readout.width(model)) {
  using enum Readout::Stage::Kind;
  const auto stream = backend.create_stream();
  int64_t inputs = readout.pooled_width(model);
  for (const Readout::Stage& form : readout.stages) {
    Stage stage{.op = {.activation = form.activation},
                .output = {backend, form.kind == language_head ? dtype : DType::float32,
                           pooling_.empty() ? tokens : sequences, form.outputs, kAlignment}};
    if (form.kind == language_head) {
      stage.op.weight = weights.head;
    } else if (form.kind == token_margin) {
      stage.own_weight = backend.pack(margin_row(checkpoint, model, form.tokens), dtype);
      stage.op.weight = stage.own_weight.get();
    } else if (form.kind == unit_length) {
      const auto share = 1 / static_cast<float>(inputs);
      stage.norm_weight = upload(backend, *stream, std::vector(inputs, std::sqrt(share)));
      stage.op.norm = {Norm::Kind::rms, stage.norm_weight.data<float>(), nullptr, 1e-24F * share};
    } else if (form.kind == norm) {
      const auto vector = [&](const char* ending) {
        return upload(backend, *stream, checkpoint.tensors().floats(form.norm.name + ending, {inputs}));
      };
      stage.norm_weight = vector(".weight");
      if (form.norm.has_bias) stage.bias = vector(".bias");
      stage.op.norm = {form.norm.kind, stage.norm_weight.data<float>(), stage.bias.data<float>(),
                       form.norm.epsilon};
    } else {
      const auto own =
          form.folder.empty() ? std::nullopt : std::optional<Tensors>(checkpoint.folder() / form.folder);
      const Tensors& tensors = own ? *own : checkpoint.tensors();
      const std::string name = form.layer(model);
      if (own) {
        own->refuse_unused([&](const std::string& tensor) {
          return tensor == name + ".weight" || (form.has_bias && tensor == name + ".bias");
        });
      }
      stage.own_weight = backend.pack(tensors.matrix(name + ".weight", form.outputs, inputs), dtype);
      if (form.has_bias)
        stage.bias = upload(backend, *stream, tensors.floats(name + ".bias", {form.outputs}));
      stage.op.weight = stage.own_weight.get();
      stage.op.bias = stage.bias.data<float>();
    }
    stages_.push_back(std::move(stage));
    widest_input_ = std::max(widest_input_, std::exchange(inputs, form.outputs));
  }
}

Matrix ReadoutRunner::run(const Context& context, const Matrix& states, const int32_t* starts,
                          int32_t sequences) const {
  Matrix result = pooling_.empty() ? states : pooled_.first(sequences);
  for (int64_t i = 0; i < std::ssize(pooling_); ++i)
    backend_.pool(context,
                  {states, starts, pooling_[i], columns_of(result, i * states.columns, states.columns)});
  for (const Stage& stage : stages_) {
    Linear op = stage.op;
    op.input = result;
    op.output = result = stage.output.first(result.rows);
    op.weight ? backend_.linear(context, op)
              : backend_.normalize(context, {op.input, nullptr, op.norm, op.output});
  }
  return columns_of(result, 0, width_);
}

}  // namespace tercel
