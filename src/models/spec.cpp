#include "models/spec.h"

#include <algorithm>

#include "core/check.h"
#include "models/families/table.h"

namespace tercel {
namespace {

/// The keys that transformers obeys in every family. The keys that it never reads are harmless.
void refuse_unsupported_keys(const Settings& config, const ModelSpec& model) {
  config["is_causal"].expect(model.is_encoder ? "false" : "true",
                             "Tercel's encoders are bidirectional, and its decoders are causal");
  config["is_encoder_decoder"].expect("false");
  for (const char* key : {"attention_chunk_size", "configuration_files", "kv_sharing_modes",
                          "per_layer_config", "pruned_heads"}) {
    config[key].expect("null", "Tercel does not apply it");
  }
}

std::string numbered(std::string name, int32_t number) {
  return name.replace(name.find('#'), 1, std::to_string(number));
}

void check_heads(const AttentionSpec& attention, const ModelSpec& model) {
  const auto [query_heads, kv_heads, head_size] = attention.heads;
  require<CheckpointError>(query_heads % kv_heads == 0,
                           "the config's num_attention_heads and num_key_value_heads do not fit: {} heads "
                           "cannot share {} KV heads evenly",
                           query_heads, kv_heads);
  const int32_t rotated = attention.rotary ? model.rotaries[*attention.rotary].size() : 0;
  require<CheckpointError>(
      head_size > 0 && head_size <= Attention::kMaxHeadSize && rotated <= head_size,
      "the config has a head size of {}, expected a head_dim that is even and at most {}", head_size,
      Attention::kMaxHeadSize);
}

}  // namespace

int64_t ProjectionSpec::outputs() const {
  int64_t all = 0;
  for (const Part& part : parts) all += part.outputs;
  return all;
}

ProjectionSpec ExpertsSpec::router() const {
  return {{{prefix + layout().router, routing.experts}}, width, has_bias, false, ProjectionSpec::Role::gate};
}

ProjectionSpec ExpertsSpec::input_of(int32_t expert) const {
  ProjectionSpec input{{}, width, has_bias, layout().is_transposed, ProjectionSpec::Role::expert};
  for (const std::string& part : layout().input) {
    input.parts.push_back({prefix + numbered(part, expert), 2 * hidden / std::ssize(layout().input)});
  }
  return input;
}

ProjectionSpec ExpertsSpec::output_of(int32_t expert) const {
  const std::string name = prefix + numbered(layout().output, expert);
  return {{{name, width}}, hidden, has_bias, layout().is_transposed, ProjectionSpec::Role::expert};
}

std::vector<const ProjectionSpec*> LayerSpec::projections() const {
  if (!mlp) return {&attention.qkv, &attention.output};
  return {&attention.qkv, &attention.output, &mlp.input, &mlp.output};
}

void LayerSpec::for_each_projection(const std::function<void(const ProjectionSpec&)>& visit) const {
  for (const ProjectionSpec* projection : projections()) visit(*projection);
  if (mlp.output_gate) visit(mlp.output_gate);
  if (!experts) return;
  visit(experts->router());
  for (int32_t expert = 0; expert < experts->routing.experts; ++expert) {
    visit(experts->input_of(expert));
    visit(experts->output_of(expert));
  }
}

int64_t LayerSpec::active_weights() const {
  int64_t weights = 0;
  for (const ProjectionSpec* each : projections()) weights += each->outputs() * each->inputs;
  if (experts)
    weights += experts->width * (experts->routing.experts + 3 * experts->hidden * experts->routing.chosen);
  return weights;
}

ModelSpec ModelSpec::read(const Settings& config) {
  ModelSpec model = families::describe(config);
  const Settings text = config["text_config"];
  for (const Settings& level : {config, text}) refuse_unsupported_keys(level, model);
  for (const LayerSpec& layer : model.layers) check_heads(layer.attention, model);

  const Settings dtype = config["dtype"] | config["torch_dtype"] | text["dtype"] | text["torch_dtype"];
  if (dtype.text("") == "float16") model.dtype = DType::float16;
  if (dtype.text("") == "bfloat16") model.dtype = DType::bfloat16;
  return model;
}

ModelSpec ModelSpec::read_decoder(const std::filesystem::path& folder, const Settings& config) {
  ModelSpec model = read(config);
  const std::string purpose = model.other_purpose(folder);
  require<CheckpointError>(purpose.empty(), "this {} model cannot generate text: {}", model.family, purpose);
  return model;
}

std::string ModelSpec::other_purpose(const std::filesystem::path& folder) const {
  if (is_encoder) return "it is an encoder, which can embed, classify or rerank";
  if (Settings::read_if_present(folder / "modules.json", Settings::Root::list))
    return "its modules.json makes it a sentence-transformers model, which embeds or reranks";
  if (is_language_model) return "";
  return fmt::format("its config's architectures names {}, {}", quote(saved_class),
                     saved_class.ends_with("Classification") ? "a classifier or a reward model"
                     : saved_class.ends_with("RewardModel")
                         ? "a reward model"
                         : "which has no head for the next token, as in an embedding model");
}

bool ModelSpec::is_reranker(const std::filesystem::path& folder, const Settings& config) const {
  return reranker && other_purpose(folder).empty() && reranker->is_claimed_by(folder, config);
}

void ModelSpec::limit_context(int32_t context) {
  for (RotaryFrequencies& rotary : rotaries) rotary.limit_context(context);
}

std::vector<ModelSpec::Table> ModelSpec::tables() const {
  std::vector<Table> all = {{token_table(), vocabulary, width}};
  const auto add = [&](const std::string& name, int64_t rows, int64_t columns) {
    if (!name.empty()) all.push_back({naming.prefix + name, rows, columns});
  };
  add(position_embedding, positions, width);
  add(type_embedding, token_types, width);
  add(relative_bias.name, relative_bias.buckets, layers[0].attention.heads.query_heads);
  return all;
}

std::vector<const NormSpec*> ModelSpec::norms() const {
  std::vector<const NormSpec*> all = {&embedding_norm, &final_norm};
  for (const LayerSpec& layer : layers) {
    for (const NormPlacement* around : {&layer.attention_norms, &layer.mlp_norms})
      all.insert(all.end(), {&around->input, &around->output, &around->sum});
    all.insert(all.end(), {&layer.attention.query_norm, &layer.attention.key_norm});
  }
  std::erase_if(all, [](const NormSpec* norm) { return !*norm; });
  return all;
}

std::vector<ModelSpec::Vector> ModelSpec::vectors() const {
  std::vector<Vector> all;
  for (const LayerSpec& layer : layers) {
    if (!layer.attention.sinks.empty())
      all.push_back({naming.prefix + layer.attention.sinks, layer.attention.heads.query_heads});
    if (layer.experts && !layer.experts->choice_bias.empty())
      all.push_back({naming.prefix + layer.experts->prefix + layer.experts->choice_bias,
                     layer.experts->routing.experts});
  }
  return all;
}

void ModelSpec::for_each_projection(const std::function<void(const ProjectionSpec&)>& visit) const {
  for (const LayerSpec& layer : layers) layer.for_each_projection(visit);
}

WorkspaceLimits ModelSpec::workspace_limits(int64_t tokens) const {
  WorkspaceLimits limits{.rows = tokens};
  for (const LayerSpec& layer : layers) {
    for (const ProjectionSpec* each : layer.projections())
      limits.inputs = std::max(limits.inputs, each->inputs);
    if (const auto& experts = layer.experts)  // a model's mixtures are all alike
      limits.mixture = {experts->routing.experts, experts->routing.chosen, experts->width, experts->hidden};
  }
  return limits;
}

}  // namespace tercel
