// Mistral is Llama with a sliding window: in every layer or, as in Ministral, in those that `layer_types`
// names. Ministral 3 has no window, and sharpens its queries as the context grows.
#include "models/families/llama.h"

namespace tercel::families {

void describe_mistral(const Settings& config, ModelSpec& model) {
  describe_like_llama(config, {.kv_heads = 8, .positions = 131072, .window = read_window(config, 4096)},
                      model);
}

void describe_ministral(const Settings& config, ModelSpec& model) { describe_mistral(config, model); }

void describe_ministral3(const Settings& config, ModelSpec& model) {
  const Settings rope = rope_parameters_of(config);
  // transformers lets the top level overrule this length only under a scaling that uses it.
  const std::string scaling = (rope["rope_type"] | rope["type"]).text("default");
  const Settings own = rope["original_max_position_embeddings"];
  const Settings trained = scaling == "yarn" || scaling == "llama3" || scaling == "longrope"
                               ? config["original_max_position_embeddings"] | own
                               : own;
  model.query_growth = {rope["llama_4_scaling_beta"].number(), read_size(trained, {}, kMaxPositions)};
  config["layer_types"].expect("null", "all of this family's layers are alike");
  describe_like_llama(config,
                      {.kv_heads = 8,
                       .head_size = 128,
                       .positions = 262144,
                       .epsilon = 1e-5,
                       .window = read_window(config, 0)},
                      model);
}

void describe_mistral3(const Settings& config, ModelSpec& model) {
  const Settings text = config["text_config"];
  const std::string type = text["model_type"].text("mistral");
  if (type != "mistral" && type != "ministral" && type != "ministral3")
    text["model_type"].refuse("mistral, ministral or ministral3");
  if (type == "mistral")
    text["layer_types"].expect("null", "transformers would ignore it, unless the model_type is ministral");
  type == "ministral3" ? describe_ministral3(text, model) : describe_mistral(text, model);
  wrap_in_multimodal(config, /*is_tied_by_default=*/true, model);
}

}  // namespace tercel::families
