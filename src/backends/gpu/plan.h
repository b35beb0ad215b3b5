// Which kernel serves an op, and in what grid. These are pure functions, tested without a GPU.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "backends/gpu/device.h"
#include "backends/gpu/layouts.h"
#include "tercel/ops.h"

namespace tercel::gpu {

enum class Kernel : uint8_t { few_rows, short_tiles, tall_tiles, query_tiles, split_keys };

constexpr std::array<std::string_view, 5> kKernelNames = {"linear/few-rows", "linear/short-tiles",
                                                          "linear/tall-tiles", "attention/query-tiles",
                                                          "attention/split-keys"};

struct Plan {
  Kernel kernel;
  int64_t blocks = 0;
  int64_t shared_bytes = 0;
  int32_t splits = 1;  ///< blocks that share one result; the last to finish merges their parts
  int32_t strips_per_block = 0;
};

/// No plan with splits has more blocks than this, so their partial results have a fixed size.
constexpr int64_t max_split_blocks(int64_t multiprocessors) { return 2 * multiprocessors; }
constexpr int64_t kMaxPartialFloats = int64_t{kTallTile.rows} * TiledShape::kOutputs;

/// `forced` is `Context::kernel`. It is ignored if it names another op's kernel.
Plan plan_linear(const Device& device, const PackedWeight& weight, int64_t rows,
                 std::string_view forced = {});
Plan plan_attention(const Device& device, const Attention& op, std::string_view forced = {});

}  // namespace tercel::gpu
