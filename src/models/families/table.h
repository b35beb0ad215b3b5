#pragma once

#include "models/architecture.h"

namespace tercel::families {

/// Reads a config by the rules of its family. Throws `CheckpointError` if it has none that we run.
Architecture describe(const Settings& config);

// Each fills in the sizes, the arithmetic and the tensors' names. To add a family, add a row to the table.
void describe_bert(const Settings& config, Architecture& model);
void describe_distilbert(const Settings& config, Architecture& model);
void describe_gpt2(const Settings& config, Architecture& model);
void describe_llama(const Settings& config, Architecture& model);
void describe_mistral(const Settings& config, Architecture& model);
void describe_qwen2(const Settings& config, Architecture& model);
void describe_qwen3(const Settings& config, Architecture& model);
void describe_roberta(const Settings& config, Architecture& model);

}  // namespace tercel::families
