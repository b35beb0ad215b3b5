// From the keys of a GGUF file's architecture to transformers' config for the same model. Where a file does
// not say something, it means what llama.cpp takes it to mean.
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "checkpoint/tensors.h"
#include "core/check.h"
#include "models/families/common.h"
#include "models/families/gguf.h"

namespace tercel::families {
namespace {

using Json = nlohmann::json;

/// Keys that only concern images, that the tensors' shapes repeat, or that llama.cpp does not apply to these
/// architectures.
constexpr std::string_view kHarmlessGgufKeys[] = {"deepstack_mapping",
                                                  "n_deepstack_layers",
                                                  "rope.dimension_sections",
                                                  "rope.scaling.finetuned",
                                                  "rope.scaling.yarn_attn_factor",
                                                  "rope.section_order",
                                                  "vocab_size"};

/// Builds a config. The constructor reads what all architectures have.
struct ConfigBuilder {
  ConfigBuilder(const GgufFile& file, const Settings& keys)
      : keys(keys),
        tensors(file.name(), file.tensors()),
        layers(read_size(keys["block_count"], {}, kMaxLayers)),
        width(read_size(keys["embedding_length"])),
        heads(read_size(keys["attention.head_count"], {}, kMaxHeads)),
        head_size(read_size(keys["attention.key_length"], width / heads)) {
    keys["attention.value_length"].integer(head_size, head_size, head_size);
    keys["attention.causal"].expect("true", "Tercel reads only decoders from GGUF");
    keys["pooling_type"].expect("0", "Tercel reads only models that generate text from GGUF");

    const std::string& type = tensors.at("token_embd.weight").type;
    config = {{"num_hidden_layers", layers},
              {"hidden_size", width},
              {"num_attention_heads", heads},
              {"max_position_embeddings", read_size(keys["context_length"], {}, kMaxPositions)},
              {"vocab_size", tensors.at("token_embd.weight").shape[0]},
              {"tie_word_embeddings", !tensors.has("output.weight")},
              {"dtype", type == "F32"    ? "float32"
                        : type == "BF16" ? "bfloat16"
                                         : "float16"}};
  }

  void read_like_llama(const char* model_type) {
    config.update({{"model_type", model_type},
                   {"intermediate_size", read_size(keys["feed_forward_length"])},
                   {"num_key_value_heads", read_size(keys["attention.head_count_kv"], heads, kMaxHeads)},
                   {"head_dim", head_size},
                   {"rms_norm_eps", keys["attention.layer_norm_rms_epsilon"].positive()},
                   {"attention_bias", tensors.has("blk.0.attn_q.bias")},
                   {"mlp_bias", tensors.has("blk.0.ffn_up.bias")},
                   {"sliding_window", nullptr},
                   {"rope_parameters", read_rope()}});
  }

  /// `count_key` is the family's name for the number of experts.
  void read_experts(const char* count_key, Routing::Score score = Routing::Score::softmax) {
    require<CheckpointError>(
        !tensors.has("blk.0.ffn_down.0.weight"),
        "{} has a tensor for each expert, a layout that llama.cpp has dropped too: convert "
        "the model again, or download a newer file",
        tensors.source());
    const int64_t gating = score == Routing::Score::softmax ? 1 : 2;
    keys["expert_gating_func"].integer(gating, gating, gating);
    config.update({{count_key, read_size(keys["expert_count"], {}, Routing::kMostExperts)},
                   {"num_experts_per_tok", read_size(keys["expert_used_count"], {}, Routing::kMostChosen)}});
  }

  /// Of an expert. Old files leave it to their tensors' shapes.
  int32_t expert_width() const {
    const Shape shape = tensors.at(fmt::format("blk.{}.ffn_down_exps.weight", layers - 1)).shape;
    return read_size(keys["expert_feed_forward_length"], shape.back());
  }

  int32_t trained_length() const {
    return read_size(keys["rope.scaling.original_context_length"],
                     config["max_position_embeddings"].get<int64_t>(), kMaxPositions);
  }

  /// 0 if there is none.
  int64_t window(int64_t fallback = 0) const {
    return keys["attention.sliding_window"].integer(0, kMaxPositions, fallback);
  }

  /// The pattern is a flag for each layer, or else the period after which a layer is full.
  void slide(int64_t length, int32_t usual_period) {
    const Settings pattern = keys["attention.sliding_window_pattern"];
    const std::vector<bool> slides = pattern.is_list() ? flags(pattern) : std::vector<bool>();
    const SlidingPattern usual = all_but_every(slides.empty() ? read_size(pattern, usual_period) : 1);
    for (int32_t i = 0; i < layers; ++i) {
      const bool is_sliding = length > 0 && (slides.empty() ? usual(i) : slides[i]);
      config["layer_types"].push_back(is_sliding ? "sliding_attention" : "full_attention");
    }
    config["sliding_window"] = std::max<int64_t>(length, 1);
  }

  /// Only the full layers have their RoPE scaled.
  void rotate_sliding_layers(double usual_theta) {
    const Json sliding = {{"rope_type", "default"},
                          {"rope_theta", keys["rope.freq_base_swa"].positive(usual_theta)}};
    config["rope_parameters"] = {{"full_attention", config["rope_parameters"]},
                                 {"sliding_attention", sliding}};
  }

  std::vector<bool> flags(const Settings& list) const {
    std::vector<bool> values;
    for (const Settings& item : list.items()) values.push_back(item.flag());
    if (std::ssize(values) != layers) list.refuse("a flag for each layer");
    return values;
  }

  double theta() const { return keys["rope.freq_base"].positive(10000); }

  Settings keys;
  Tensors tensors;
  int32_t layers;
  int32_t width;
  int32_t heads;
  int32_t head_size;
  Json config;

 private:
  Json read_rope() const {
    const int32_t rotated = read_size(keys["rope.dimension_count"], head_size, head_size);
    Json rope = read_rope_scaling(rotated);
    rope["rope_theta"] = theta();
    // The share is multiplied by the head's size and rounded down, so it must not fall short.
    if (rotated < head_size) rope["partial_rotary_factor"] = (rotated + 0.5) / head_size;
    return rope;
  }

  Json read_rope_scaling(int32_t rotated) const {
    const Settings type = keys["rope.scaling.type"];
    const std::string kind = type.text("linear");
    const Settings magnitude = keys["rope.scaling.attn_factor"];
    const Settings factor = keys["rope.scaling.factor"] | keys["rope.scale_linear"];
    const bool has_factor = kind != "none" && factor.number(0) != 0 && factor.number() != 1;
    const int32_t trained = trained_length();
    if (kind != "none" && kind != "linear" && kind != "yarn" && kind != "longrope")
      type.refuse("none, linear, yarn or longrope");

    // Llama 3's scaling comes as a divisor for each frequency, which is LongRoPE with both of its lists
    // alike.
    const bool has_one_list = tensors.has("rope_freqs.weight");
    if (has_one_list || tensors.has("rope_factors_long.weight")) {
      if (has_factor) factor.refuse("1, since the file has a factor for each frequency");
      const auto list = [&](const char* name) {
        return tensors.floats(has_one_list ? "rope_freqs.weight" : name, {rotated / 2});
      };
      return {{"rope_type", "longrope"},
              {"short_factor", list("rope_factors_short.weight")},
              {"long_factor", list("rope_factors_long.weight")},
              {"original_max_position_embeddings", trained},
              {"attention_factor", magnitude.positive(1)}};
    }
    magnitude.expect("1");
    if (kind == "yarn") return read_yarn(has_factor ? factor.positive() : 1, trained);
    if (has_factor) return {{"rope_type", "linear"}, {"factor", factor.positive()}};
    return {{"rope_type", "default"}};
  }

  Json read_yarn(double factor, int32_t trained) const {
    keys["rope.scaling.yarn_ext_factor"].expect("1");
    return {{"rope_type", "yarn"},
            {"factor", factor},
            {"original_max_position_embeddings", trained},
            {"beta_fast", keys["rope.scaling.yarn_beta_fast"].positive(32)},
            {"beta_slow", keys["rope.scaling.yarn_beta_slow"].positive(1)},
            {"truncate", keys["rope.scaling.yarn_truncate"].flag(true)},
            {"mscale", 1},
            {"mscale_all_dim", keys["rope.scaling.yarn_log_multiplier"].number(0)}};
  }
};

/// Only the 27B models, which have `largest_layers`, scale their scores by other than the size of a head.
void gemma_from_gguf(ConfigBuilder& model, const char* model_type, int32_t largest_layers, double usual_cap) {
  model.read_like_llama(model_type);
  model.config["query_pre_attn_scalar"] =
      model.layers == largest_layers ? model.width / model.heads : model.head_size;
  const double cap = model.keys["final_logit_softcapping"].number(usual_cap);
  model.config["final_logit_softcapping"] = cap != 0 ? Json(cap) : Json();
}

void gemma2_from_gguf(ConfigBuilder& model) {
  gemma_from_gguf(model, "gemma2", 46, 30);
  model.config["attn_logit_softcapping"] = model.keys["attn_logit_softcapping"].positive(50);
  model.slide(model.window(4096), 2);
}

void gemma3_from_gguf(ConfigBuilder& model) {
  gemma_from_gguf(model, "gemma3_text", 62, 0);
  model.slide(model.window(), 6);
  model.rotate_sliding_layers(10000);
}

/// The file counts the layers for multi-token prediction among its blocks.
void glm4_moe_from_gguf(ConfigBuilder& model) {
  const Settings& keys = model.keys;
  const auto mtp_layers = static_cast<int32_t>(keys["nextn_predict_layers"].integer(0, model.layers - 1, 0));
  model.layers -= mtp_layers;
  model.read_like_llama("glm4_moe");
  model.read_experts("n_routed_experts", Routing::Score::sigmoid);
  model.config.update({{"num_hidden_layers", model.layers},
                       {"num_nextn_predict_layers", mtp_layers},
                       {"partial_rotary_factor", 1},  // unless the RoPE settings have another
                       {"use_qk_norm", model.tensors.has("blk.0.attn_q_norm.weight")},
                       {"moe_intermediate_size", model.expert_width()},
                       {"n_shared_experts", keys["expert_shared_count"].integer(0, Routing::kMostChosen)},
                       {"first_k_dense_replace", keys["leading_dense_block_count"].integer(0, kMaxLayers, 0)},
                       {"routed_scaling_factor", keys["expert_weights_scale"].positive(1)},
                       {"norm_topk_prob", keys["expert_weights_norm"].flag(false)},
                       {"n_group", read_size(keys["expert_group_count"], 1)},
                       {"topk_group", read_size(keys["expert_group_used_count"], 1)}});
}

void gpt_oss_from_gguf(ConfigBuilder& model) {
  model.read_like_llama("gpt_oss");
  model.read_experts("num_local_experts");
  model.config["intermediate_size"] = model.expert_width();
  model.slide(model.window(), 2);
  // The model was trained without YaRN's rounding, and files from before that key existed do not say so.
  if (Json& rope = model.config["rope_parameters"]; rope.contains("truncate"))
    rope["truncate"] = model.keys["rope.scaling.yarn_truncate"].flag(false);
}

void gpt2_from_gguf(ConfigBuilder& model) {
  model.config.update({{"model_type", "gpt2"},
                       {"n_inner", read_size(model.keys["feed_forward_length"])},
                       {"layer_norm_epsilon", model.keys["attention.layer_norm_epsilon"].positive()}});
}

void granite_from_gguf(ConfigBuilder& model) {
  const Settings& keys = model.keys;
  keys["rope.scaling.finetuned"].expect("true", "in this architecture it turns the rotary embedding on");
  model.read_like_llama("granite");
  model.config.update(
      {{"attention_multiplier", keys["attention.scale"].positive(1 / std::sqrt(model.head_size))},
       {"embedding_multiplier", keys["embedding_scale"].positive(1)},
       {"residual_multiplier", keys["residual_scale"].positive(1)},
       {"logits_scaling", keys["logit_scale"].positive()}});
}

void llama_from_gguf(ConfigBuilder& model) {
  const bool has_experts = model.keys["expert_count"].integer(0, Routing::kMostExperts, 0) > 0;
  model.read_like_llama(has_experts ? "mixtral" : "llama");
  if (has_experts) model.read_experts("num_local_experts");
}

void mistral3_from_gguf(ConfigBuilder& model) {
  const double growth = model.keys["attention.temperature_scale"].number(0);
  model.read_like_llama(growth != 0 ? "ministral3" : "mistral");
  if (growth == 0) return;
  model.config["rope_parameters"].update(
      {{"llama_4_scaling_beta", growth}, {"original_max_position_embeddings", model.trained_length()}});
}

void olmo_from_gguf(ConfigBuilder& model) {
  model.read_like_llama(model.window() > 0 ? "olmo3" : "olmo2");
  if (model.window() == 0) return;
  model.slide(model.window(), 4);
  model.rotate_sliding_layers(model.theta());
}

void phi3_from_gguf(ConfigBuilder& model) {
  model.read_like_llama("phi3");
  model.config.update(
      {{"sliding_window", model.window()}, {"original_max_position_embeddings", model.trained_length()}});
}

void qwen2_from_gguf(ConfigBuilder& model) { model.read_like_llama("qwen2"); }
void qwen3_from_gguf(ConfigBuilder& model) { model.read_like_llama("qwen3"); }

void qwen_moe_from_gguf(ConfigBuilder& model, const char* model_type, bool normalizes) {
  model.read_like_llama(model_type);
  model.read_experts("num_experts");
  model.config.update({{"moe_intermediate_size", model.expert_width()}, {"norm_topk_prob", normalizes}});
}

void qwen2_moe_from_gguf(ConfigBuilder& model) {
  qwen_moe_from_gguf(model, "qwen2_moe", /*normalizes=*/false);
  const Settings shared = model.keys["expert_shared_feed_forward_length"] | model.keys["feed_forward_length"];
  model.config.update(
      {{"qkv_bias", model.config["attention_bias"]}, {"shared_expert_intermediate_size", read_size(shared)}});
}

void qwen3_moe_from_gguf(ConfigBuilder& model) {
  model.keys["expert_shared_feed_forward_length"].expect("0", "this architecture has no shared expert");
  qwen_moe_from_gguf(model, "qwen3_moe", /*normalizes=*/true);
}

void smollm3_from_gguf(ConfigBuilder& model) {
  model.read_like_llama("smollm3");
  const Settings pattern = model.keys["attention.rope_pattern"];
  for (const bool rotates : pattern ? model.flags(pattern) : std::vector<bool>())
    model.config["no_rope_layers"].push_back(rotates ? 1 : 0);
}

struct GgufArchitecture {
  std::string_view name;
  void (*read)(ConfigBuilder& model);
  bool interleaves_rotary = false;
};

/// A vision-language model's file holds only its text model.
constexpr GgufArchitecture kGgufArchitectures[] = {
    {"gemma2", gemma2_from_gguf},
    {"gemma3", gemma3_from_gguf},
    {"glm4moe", glm4_moe_from_gguf},
    {"gpt-oss", gpt_oss_from_gguf},
    {"gpt2", gpt2_from_gguf},
    {"granite", granite_from_gguf, true},
    {"llama", llama_from_gguf, true},
    {"mistral3", mistral3_from_gguf, true},
    {"olmo2", olmo_from_gguf},
    {"phi3", phi3_from_gguf},
    {"qwen2", qwen2_from_gguf},
    {"qwen2moe", qwen2_moe_from_gguf},
    {"qwen2vl", qwen2_from_gguf},
    {"qwen3", qwen3_from_gguf},
    {"qwen3moe", qwen3_moe_from_gguf},
    {"qwen3vl", qwen3_from_gguf},
    {"smollm3", smollm3_from_gguf, true},
};

const GgufArchitecture& gguf_architecture(std::string_view name) {
  std::string known;
  for (const GgufArchitecture& architecture : kGgufArchitectures) {
    if (architecture.name == name) return architecture;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", architecture.name);
  }
  fail<CheckpointError>("the architecture {} is not supported: from GGUF, Tercel runs {}", quote(name),
                        known);
}

}  // namespace

std::string gguf_config(const GgufFile& file) {
  file.section("general")["type"].expect("model", "Tercel reads adapters only as PEFT saves them");
  const GgufArchitecture& architecture = gguf_architecture(file.section("general")["architecture"].text());
  ConfigBuilder model(file, file.section(architecture.name));
  architecture.read(model);
  if (!model.config.contains("num_experts_per_tok")) {
    for (const char* key : {"expert_count", "expert_used_count"})
      model.keys[key].expect("0", "Tercel runs this architecture only without experts");
  }
  model.keys.refuse_unread(kHarmlessGgufKeys);
  return model.config.dump();
}

bool gguf_interleaves_rotary(std::string_view architecture) {
  return gguf_architecture(architecture).interleaves_rotary;
}

}  // namespace tercel::families
