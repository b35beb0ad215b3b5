#pragma once

#include <string>

#include "tercel/backend.h"

namespace tercel::gpu {

/// See `LaneProbe`.
std::string probe_lanes(Stream& stream, DType dtype);

}  // namespace tercel::gpu
