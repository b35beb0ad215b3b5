#include "models/stored_model.h"

#include <algorithm>
#include <set>

namespace tercel {
namespace {

/// The endings of buffers that old versions of transformers saved, and that it now computes from the config.
constexpr std::string_view kBuffers[] = {".attn.bias",
                                         ".attn.masked_bias",
                                         "embeddings.position_ids",
                                         "embeddings.token_type_ids",
                                         "rotary_emb.cos_cached",
                                         "rotary_emb.inv_freq",
                                         "rotary_emb.sin_cached"};

/// As in transformers, a tied matrix may be stored under either name, and two that differ are not tied.
void settle_head(Architecture& model, const Tensors& tensors) {
  if (model.is_encoder || !model.head.empty()) return;
  const std::string head = std::string(Architecture::kHead) + ".weight";
  const std::string table = model.token_table() + ".weight";
  if (tensors.has(head) && !tensors.has(table)) {
    model.is_stored_as_head = true;
  } else if (find_codes(tensors, Architecture::kHead) ||
             (tensors.has(head) && !tensors.are_equal(head, table))) {
    model.head = Architecture::kHead;
  }
}

/// The tensors that a model reads.
class UsedTensors {
 public:
  UsedTensors(const Architecture& model, const Checkpoint& checkpoint) : model_(model) {
    for (const auto& table : {model.token_embedding, model.position_embedding, model.type_embedding}) {
      if (!table.empty()) add_dense(model.prefix + table, false);
    }
    for (const auto& norm : {model.embedding_norm, model.final_norm}) add_norm(norm, checkpoint.tensors());
    for (const LayerArchitecture& layer : model.layers) {
      for (const auto& norm : {layer.attention_norm, layer.query_norm, layer.key_norm, layer.mlp_norm})
        add_norm(norm, checkpoint.tensors());
      for (const ProjectionNames* names : layer.projections()) {
        for (const auto& part : names->parts)
          add_linear(model.prefix + part.name, names->has_bias, checkpoint);
      }
    }
    if (!model.is_encoder) add_linear(Architecture::kHead, false, checkpoint);
  }

  void add_dense(const std::string& layer, bool has_bias) {
    names_.insert(layer + ".weight");
    if (has_bias) names_.insert(layer + ".bias");
  }

  bool has(const std::string& name) const { return names_.contains(name); }
  /// Whether the tensor belongs to a dense layer that is used, even if the tensor itself is not.
  bool has_layer_of(const std::string& name) const {
    return has(name.substr(0, name.rfind('.')) + ".weight");
  }

 private:
  void add_linear(const std::string& layer, bool has_bias, const Checkpoint& checkpoint) {
    for (std::string& name : checkpoint.tensors_of(layer)) names_.insert(std::move(name));
    if (has_bias) names_.insert(layer + ".bias");
  }

  void add_norm(const std::string& name, const Tensors& tensors) {
    if (name.empty()) return;
    const auto [weight, bias] = norm_tensors(tensors, model_.prefix + name);
    names_.insert(weight);
    if (model_.norm == Norm::Kind::layer) names_.insert(bias);
  }

  const Architecture& model_;
  std::set<std::string> names_;
};

bool is_buffer(std::string_view name) {
  return std::ranges::any_of(kBuffers, [&](std::string_view ending) { return name.ends_with(ending); });
}

bool is_in_spare_head(std::string_view name, const Architecture& model) {
  if (name.starts_with(model.prefix)) name.remove_prefix(model.prefix.size());
  return std::ranges::count(model.spare_heads, name.substr(0, name.find('.'))) > 0;
}

}  // namespace

Architecture as_stored(Architecture model, const Checkpoint& checkpoint,
                       std::initializer_list<Readout> readouts) {
  const Tensors& tensors = checkpoint.tensors();
  if (std::ranges::none_of(tensors.all(),
                           [&](const auto& entry) { return entry.first.starts_with(model.prefix); }))
    model.prefix.clear();
  settle_head(model, tensors);

  UsedTensors used(model, checkpoint);
  for (const Readout& readout : readouts) {
    for (const Readout::Stage& stage : readout.stages) {
      if (stage.kind == Readout::Stage::Kind::product && stage.folder.empty())
        used.add_dense(stage.layer(model), stage.has_bias);
    }
  }
  tensors.refuse_unused([&](const std::string& name) {
    return used.has(name) || is_buffer(name) || (is_in_spare_head(name, model) && !used.has_layer_of(name));
  });
  return model;
}

std::pair<std::string, std::string> norm_tensors(const Tensors& tensors, const std::string& norm) {
  const auto either = [&](const char* ending, const char* old_ending) {
    return norm + (tensors.has(norm + old_ending) ? old_ending : ending);
  };
  return {either(".weight", ".gamma"), either(".bias", ".beta")};
}

}  // namespace tercel
