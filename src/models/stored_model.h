// Matches an architecture with the tensors that a checkpoint really holds.
#pragma once

#include "checkpoint/checkpoint.h"
#include "models/readout.h"

namespace tercel {

/// The architecture with the prefix and the tying that the checkpoint has. Throws `CheckpointError` for a
/// tensor that is neither used, by the transformer or by one of the `readouts`, nor known to be harmless.
Architecture as_stored(Architecture model, const Checkpoint& checkpoint,
                       std::initializer_list<Readout> readouts = {});

/// The names of a norm's weight and bias, which old files call gamma and beta.
std::pair<std::string, std::string> norm_tensors(const Tensors& tensors, const std::string& norm);

}  // namespace tercel
