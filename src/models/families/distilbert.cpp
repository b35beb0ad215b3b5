// DistilBERT: BERT under other names, with no token types and no pooler.
#include "models/families/bert.h"

namespace tercel::families {

void describe_distilbert(const Settings& config, ModelSpec& model) {
  // In transformers, the usual names of the sizes override DistilBERT's own.
  describe_like_bert(config,
                     {.heads = read_even_heads(config["hidden_size"] | config["dim"],
                                               config["num_attention_heads"] | config["n_heads"]),
                      .layers = read_size(config["num_hidden_layers"] | config["n_layers"], {}, kMaxLayers),
                      .mlp_width = read_size(config["hidden_dim"]),
                      .activation = read_activation(config["activation"], "gelu"),
                      .layer = "transformer.layer",
                      .query = "attention.q_lin",
                      .key = "attention.k_lin",
                      .value = "attention.v_lin",
                      .attention_output = "attention.out_lin",
                      .attention_norm = "sa_layer_norm",
                      .mlp_input = "ffn.lin1",
                      .mlp_output = "ffn.lin2",
                      .mlp_norm = "output_layer_norm"},
                     model);
  model.naming = {"distilbert."};
  model.sequence_classifier = {.hidden = "pre_classifier", .activation = Activation::relu};
  model.spare_parts = {"classifier",       "pre_classifier",  "qa_outputs",
                       "vocab_layer_norm", "vocab_projector", "vocab_transform"};
}

}  // namespace tercel::families
