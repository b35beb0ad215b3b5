// BERT, and the RoBERTas, which differ from it only in their positions and their heads.
#include "models/families/common.h"
#include "models/families/table.h"

namespace tercel::families {

void describe_bert(const Settings& config, Architecture& model) {
  config["position_embedding_type"].expect("absolute");
  config["is_decoder"].expect("false");
  config["add_cross_attention"].expect("false");
  describe_heads(config["hidden_size"], config["num_attention_heads"], model);
  model.mlp_width = read_size(config["intermediate_size"]);
  model.token_types = read_size(config["type_vocab_size"], 2);
  model.norm_epsilon = static_cast<float>(config["layer_norm_eps"].positive(1e-12));
  model.activation = read_activation(config["hidden_act"], "gelu");

  model.prefix = "bert.";
  model.pooler = "pooler.dense";
  model.classifier = {model.pooler, Activation::tanh, "classifier"};
  model.spare_heads = {"classifier", "cls", "pooler", "qa_outputs"};
  model.type_embedding = "embeddings.token_type_embeddings";
  describe_encoder(config, config["num_hidden_layers"],
                   {"encoder.layer", "attention.self.query", "attention.self.key", "attention.self.value",
                    "attention.output.dense", "attention.output.LayerNorm", "intermediate.dense",
                    "output.dense", "output.LayerNorm"},
                   model);
}

void describe_roberta(const Settings& config, Architecture& model) {
  describe_bert(config, model);
  model.prefix = "roberta.";
  model.classifier = {"classifier.dense", Activation::tanh, "classifier.out_proj"};
  model.spare_heads = {"classifier", "lm_head", "pooler", "qa_outputs"};
  model.padding_token = static_cast<int32_t>(config["pad_token_id"].integer(0, kMaxPositions, 1));
  if (model.first_position() >= model.positions)
    config["max_position_embeddings"].refuse("more than pad_token_id + 1");
}

}  // namespace tercel::families
