#pragma once

#include "models/spec.h"

namespace tercel::families {

/// Reads a config by the rules of its family. Throws `CheckpointError` if it has none that we run.
ModelSpec describe(const Settings& config);

// Each family's function fills in the sizes, the arithmetic and the tensors' names.
#define TERCEL_FAMILY(model_type, class_stem, function) \
  void function(const Settings& config, ModelSpec& model);
#include "models/families/table.inc"
#undef TERCEL_FAMILY

}  // namespace tercel::families
