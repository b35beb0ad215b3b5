#include "models/architecture.h"

#include "checkpoint/checkpoint.h"
#include "core/check.h"
#include "models/families/table.h"

namespace tercel {
namespace {

/// The keys that transformers obeys in every family. The keys that it never reads are harmless.
void refuse_unsupported_keys(const Settings& config, const Architecture& model) {
  config["is_causal"].expect(model.is_encoder ? "false" : "true",
                             "Tercel's encoders are bidirectional, and its decoders are causal");
  config["is_encoder_decoder"].expect("false");
  for (const char* key : {"attention_chunk_size", "configuration_files", "kv_sharing_modes",
                          "per_layer_config", "pruned_heads"}) {
    config[key].expect("null", "Tercel does not apply it");
  }
}

}  // namespace

Architecture Architecture::read(const Settings& config) {
  Architecture model = families::describe(config);
  refuse_unsupported_keys(config, model);
  const std::string dtype = (config["dtype"] | config["torch_dtype"]).text("");
  if (dtype == "float16") model.dtype = DType::float16;
  if (dtype == "bfloat16") model.dtype = DType::bfloat16;

  const auto [query_heads, kv_heads, head_size] = model.heads;
  require<CheckpointError>(query_heads % kv_heads == 0,
                           "the config's num_attention_heads and num_key_value_heads do not fit: {} heads "
                           "cannot share {} KV heads evenly",
                           query_heads, kv_heads);
  require<CheckpointError>(
      head_size > 0 && head_size <= Attention::kMaxHeadSize && model.rotary.size() <= head_size,
      "the config has a head size of {}, expected a head_dim that is even and at most {}", head_size,
      Attention::kMaxHeadSize);
  return model;
}

Architecture Architecture::read_decoder(const std::filesystem::path& folder, const Settings& config) {
  refuse_adapter(folder);
  Architecture model = read(config);
  const std::string purpose = model.other_purpose(folder);
  require<CheckpointError>(purpose.empty(), "this {} model cannot generate text: {}", model.family, purpose);
  return model;
}

std::string Architecture::other_purpose(const std::filesystem::path& folder) const {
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

}  // namespace tercel
