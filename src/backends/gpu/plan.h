// Which kernel serves an op, and in what grid. These are pure functions, tested without a GPU.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "backends/gpu/device.h"
#include "backends/gpu/layouts.h"
#include "tercel/attention.h"

namespace tercel::gpu {

enum class Kernel : uint8_t {
  few_rows,
  short_tiles,
  tall_tiles,
  query_tiles,
  split_keys,
  product_warpgroups,
  dense_tiles,
  attention_warpgroups
};

/// The names of a device's kernels, in the order of `Kernel`.
std::span<const std::string_view> kernel_names(const Device& device);

/// The kernel that `Context::kernel` names, if it is one of this op's.
std::optional<Kernel> forced_kernel(const Device& device, std::string_view name, std::string_view op);

/// How attention by warpgroups divides its work. See hopper/attention_queue.h.
struct QueryTiling {
  int32_t groups = 0;   ///< that compute
  int32_t heads = 0;    ///< in a tile
  int32_t queries = 0;  ///< in a tile
  int32_t strands = 0;  ///< in a sequence
  int32_t section = 0;  ///< strands in one
  int32_t most_tiles = 0;
  int32_t box_keys = 0;  ///< in one copy, which never crosses a page
  int32_t per_head = 0;  ///< 2^16 / heads, rounded up

  /// row / heads
  constexpr int query_of(int row) const { return row * per_head >> 16; }
};

/// How a product divides its work, where that is not fixed by its kernel.
struct ProductTiling {
  static constexpr int kGateBytes = 16;

  int32_t strips = 0;  ///< in a block
  RingShape ring;

  // For a few rows.
  int32_t full_blocks = 0;  ///< the blocks after these have one strip fewer
  int32_t sums_offset = 0;
  int32_t prefetched_stages = 0;  ///< beyond the ring, while the previous kernel runs

  // By warpgroups.
  int32_t rows = 0;  ///< in a tile
  Divisor row_tiles;
  Divisor splits;
  int32_t input_stages = 0;
  int32_t gates_offset = 0;

  /// Padded so that a warp's stores fall in different banks.
  constexpr int sum_stride() const { return strips * kTile + 4; }
};

/// How the dense product divides its work. See hopper/dense.cu.
struct DenseTiling {
  int32_t shape = 0;  ///< among `kDenseShapes`
  int32_t stages = 0;
  int32_t cluster = 1;  ///< blocks that take tiles one above another, and share the fetching of their weights
  int32_t row_tiles = 0;  ///< counting a cluster's as one
  int32_t column_tiles = 0;
  int32_t band = 0;  ///< column tiles that go through all the rows together
};

struct Plan {
  Kernel kernel;
  int64_t blocks = 0;
  int64_t shared_bytes = 0;
  int32_t splits = 1;        ///< blocks that share one result; the last to finish merges their parts
  int32_t row_tiles = 1;     ///< of a portable attention kernel, in a sequence
  int32_t spare_parts = 0;   ///< for long sequences, beyond their `splits`. See kernels/key_parts.h
  bool spares_lead = false;  ///< the grid runs backwards
  ProductTiling product;
  DenseTiling dense;
  QueryTiling attention;
};

constexpr int32_t kMostKeyParts = 32;          ///< of one sequence
constexpr int32_t kMostUnevenSequences = 512;  ///< since every block reads all their lengths

/// No plan has more blocks in splits, or over half as many spare. So partial results have a fixed size.
constexpr int64_t max_split_blocks(int64_t multiprocessors) { return 2 * multiprocessors; }
/// A product's tile, or two of attention's.
constexpr int64_t kMaxPartialFloats =
    std::max(tiled_shape(true, Family::nvidia).rows * TiledShape::kOutputs,
             2 * kTile * (Attention::kMaxHeadSize + AttentionShape::kPartialExtra));

/// Whether copies of 16 bytes can fetch 16-bit values that are these distances apart.
bool is_aligned(const void* data, std::initializer_list<int64_t> distances);
bool is_aligned(const Attention& op);

/// Whether the scores need only a positive scale.
constexpr bool is_plain(const Attention& op) { return op.scale > 0 && !op.changes.any(); }

/// Whether the product is dense, is followed by no more than a bias, a GELU and a residual, and goes to
/// aligned rows.
bool has_simple_ending(const Linear& op, const PackedWeight& weight);

/// `forced` is `Context::kernel`. It is ignored if it names another op's kernel, and refused if it cannot
/// serve.
Plan plan_linear(const Device& device, const PackedWeight& weight, int64_t rows, std::string_view forced = {},
                 bool ends_simply = false);
Plan plan_dense_tiles(const Device& device, const PackedWeight& weight, int64_t rows);
Plan plan_attention(const Device& device, const Attention& op, std::string_view forced = {});

/// A kernel that starts early takes whatever room there is, and two of its blocks on one multiprocessor get
/// the bandwidth of one. This claims over half the shared memory, so that they cannot pair up, and nor can
/// those of the next kernel. If two kernels in a row are spread, the second cannot start early.
void spread(const Device& device, Plan& plan);

}  // namespace tercel::gpu
