#pragma once

#include <cstdint>
#include <filesystem>

namespace tercel {

/// Writes a model.safetensors that suits the folder's config.json, in GPTQ's layout if that asks for it. The
/// weights are random, and of a size that keeps the activations near 1, so a model can be timed without its
/// own.
void write_random_weights(const std::filesystem::path& folder, uint64_t seed);

}  // namespace tercel
