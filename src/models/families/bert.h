#pragma once

#include "models/families/common.h"

namespace tercel::families {

/// A relative of BERT: its sizes, and what the parts of a layer are called.
struct BertVariant {
  HeadShape heads;
  int32_t layers = 0;
  int32_t mlp_width = 0;
  Activation activation = Activation::gelu;
  double epsilon = 1e-12;

  std::string layer = "encoder.layer";
  std::string query = "attention.self.query";
  std::string key = "attention.self.key";
  std::string value = "attention.self.value";
  std::string attention_output = "attention.output.dense";
  std::string attention_norm = "attention.output.LayerNorm";
  std::string mlp_input = "intermediate.dense";
  std::string mlp_output = "output.dense";
  std::string mlp_norm = "output.LayerNorm";

  /// Takes the sizes from BERT's own keys.
  static BertVariant read(const Settings& config);
};

void describe_like_bert(const Settings& config, const BertVariant& variant, ModelSpec& model);

/// RoBERTa's way of numbering positions, and its heads.
void take_after_roberta(const Settings& config, int32_t padding_token, ModelSpec& model);

}  // namespace tercel::families
