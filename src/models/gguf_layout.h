#pragma once

#include "checkpoint/checkpoint.h"
#include "models/spec.h"

namespace tercel {

/// Gives a model the names and the layouts that its tensors have in a GGUF file. llama.cpp names a tensor by
/// its place in the model, so one rule serves every family.
void lay_out_as_gguf(ModelSpec& model, const Checkpoint& checkpoint);

}  // namespace tercel
