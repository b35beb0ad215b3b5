// DistilBERT: BERT under other names, with no token types and no pooler.
#include "models/families/common.h"
#include "models/families/table.h"

namespace tercel::families {

void describe_distilbert(const Settings& config, Architecture& model) {
  // In transformers, the usual names of the sizes override DistilBERT's own.
  describe_heads(config["hidden_size"] | config["dim"], config["num_attention_heads"] | config["n_heads"],
                 model);
  model.mlp_width = read_size(config["hidden_dim"]);
  model.norm_epsilon = 1e-12F;
  model.activation = read_activation(config["activation"], "gelu");

  model.prefix = "distilbert.";
  model.classifier = {"pre_classifier", Activation::relu, "classifier"};
  model.spare_heads = {"classifier",       "pre_classifier",  "qa_outputs",
                       "vocab_layer_norm", "vocab_projector", "vocab_transform"};
  describe_encoder(config, config["num_hidden_layers"] | config["n_layers"],
                   {"transformer.layer", "attention.q_lin", "attention.k_lin", "attention.v_lin",
                    "attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"},
                   model);
}

}  // namespace tercel::families
