#pragma once

#include "tercel/engine.h"
#include "text/vocabulary.h"

namespace tercel {

/// Throws `InvalidArgument`, naming the field, unless the model can serve the request.
void check(const Request& request, const EngineInfo& model, const Vocabulary& vocabulary);

/// As in `AdapterTile::adapter`. Throws `InvalidArgument` for a name that no adapter has.
int32_t adapter_of(const Request& request, const EngineInfo& model);

}  // namespace tercel
