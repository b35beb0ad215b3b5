#pragma once

#include <cstdint>
#include <filesystem>

namespace tercel {

/// Writes a model.safetensors that suits the folder's config.json, in GPTQ's layout if that asks for it. The
/// weights are random, and scaled to keep the activations near 1, so that a model can be timed from its
/// config alone.
void write_random_weights(const std::filesystem::path& folder, uint64_t seed);

}  // namespace tercel
