// Which kernel serves an op, and in what grid. Plans come from pure functions, which are tested without a
// GPU. A plan chooses tiles and who adds which partial sums. Among the plans of one `Phase` it cannot change
// a result.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "backends/gpu/device.h"
#include "backends/gpu/layouts.h"
#include "tercel/attention.h"
#include "tercel/backend.h"

namespace tercel::gpu {

enum class Kernel : uint8_t {
  few_rows,
  short_tiles,
  tall_tiles,
  query_tiles,
  split_keys,
  product_warpgroups,
  dense_tiles,
  attention_warpgroups,
  mapped_split_keys,
  // These cannot be asked for by name.
  shared_prefix,
  few_experts,
  short_expert_tiles,
  tall_expert_tiles,
  expert_warpgroups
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

/// How decode attention divides each sequence's keys. See kernels/key_parts.h.
struct KeyTiling {
  int32_t spare_parts = 0;   ///< for long sequences, beyond the plan's `splits`
  bool spares_lead = false;  ///< the grid runs backwards
  int32_t slots = 0;         ///< for partial results, that each part has
  int32_t slot_rows = 0;     ///< in a block's tile, which may have room for more
};

/// Evenly spaced runs of the next GEMM's weight, which a kernel brings into the L2 cache while it leaves the
/// memory idle. Asked for all at once, they would hold up the reads that the step is waiting for.
struct Lookahead {
  int32_t offset = 0;  ///< of the first run, in bytes
  int32_t stride = 0;
  int32_t bytes = 0;
  int32_t runs = 0;
  int32_t cycles = 0;  ///< between two runs of one block
};

/// How the GEMM for a few rows divides its work. See kernels/linear_few_rows.cu.
struct FewRowsTiling {
  int32_t blocks = 0;
  int32_t strips = 0;       ///< in a block
  int32_t full_blocks = 0;  ///< the blocks after these have one strip fewer
  int32_t crews = 0;        ///< of warps, each of which takes a strip at a time
  int32_t warps = 0;
  RingShape ring;
  int32_t sums_offset = 0;
  Lookahead lookahead;  ///< while the previous kernel still runs
};

/// How the GEMM by warpgroups divides its work. See hopper/linear_feed.h.
struct WarpgroupTiling {
  /// Some columns of tiles, all as wide.
  struct Columns {
    int32_t first_slab = 0;
    int32_t slabs = 0;  ///< that one block takes
    Divisor count;
  };

  struct Tile {
    int32_t first_row;
    int32_t first_slab;
    int32_t slabs;  ///< that exist
  };

  /// A band of rows goes through all the columns while its inputs stay in the L2 cache, and neighbouring
  /// tiles share their weights. `rank` is the block's, among the `sharers`.
  constexpr Tile locate(int tile, int rank) const {
    const Columns columns = tile < wide_tiles ? wide : narrow;
    const int index = tile < wide_tiles ? tile : tile - wide_tiles;
    const int first = index / columns.count / band * band.value();
    const Divisor height = first + band.value() <= row_tiles ? band : last_band;
    const int within = index - first * columns.count.value();
    const int first_slab = columns.first_slab + (within / height * sharers + rank) * columns.slabs;
    return {(first + within % height) * rows, first_slab, std::clamp(slabs - first_slab, 0, columns.slabs)};
  }

  int32_t rows = 0;      ///< in a tile
  int32_t groups = 0;    ///< that compute
  int32_t clusters = 0;  ///< each has a block for each split, or its `sharers`
  int32_t sharers =
      1;  ///< blocks that take the slabs of a tile side by side, and share the fetching of its inputs
  int32_t slabs = 0;
  bool is_fp8 = false;  ///< as in `ProductShape`

  int32_t row_tiles = 0;
  Divisor band;  ///< of row tiles
  Divisor last_band;
  Columns wide;
  Columns narrow;  ///< these come last, so that a partly filled wave is spread over the whole device
  int32_t wide_tiles = 0;
  int32_t tiles = 0;

  // Shared memory.
  int32_t stages = 0;
  int32_t chunk_bytes = 0;  ///< of the weights of all the groups
  int32_t weights_offset = 0;
  int32_t stash_offset = 0;  ///< of the sums; 0 if they take the place of the rings
  int32_t barriers_offset = 0;
};

/// The first pages of a decode step's KV cache, which its QKV GEMM brings into the L2 cache. That GEMM is too
/// small to keep the memory busy, and attention does nothing but read.
struct CacheLookahead {
  static constexpr int kDelay = 2000;  ///< cycles, so that the GEMM's own reads go first

  int32_t pages = 0;       ///< of keys or of values, among all the sequences
  int32_t page_bytes = 0;  ///< of one layer's keys
};

/// How the dense GEMM divides its work. See hopper/dense.cu.
struct DenseTiling {
  int32_t shape = 0;       ///< among `kDenseShapes`
  int32_t input_rows = 0;  ///< that a stage holds: a tile's, or fewer if the input has no more
  int32_t stages = 0;
  int32_t cluster = 1;  ///< blocks that take tiles one above another, and share the fetching of their weights
  int32_t row_tiles = 0;  ///< counting a cluster's as one
  int32_t column_tiles = 0;
  int32_t band = 0;  ///< column tiles that go through all the rows together
};

/// What a launch is expected to take on an H100, in microseconds. Only Hopper's GEMMs, which have many
/// tilings to choose from, estimate it.
struct Cost {
  double main_loop = 0;  ///< on the busiest multiprocessor
  double epilogues = 0;  ///< as far as no main loop hides them, with the launch and the split-K reduction
  double traffic = 0;    ///< the delay that reading tiles from the L2 cache adds

  double total() const { return main_loop + epilogues + traffic; }
};

struct Plan {
  Kernel kernel;
  int64_t blocks = 0;
  int64_t shared_bytes = 0;
  int32_t splits = 1;     ///< of a GEMM's inputs, or of a sequence's keys
  int64_t rows = 0;       ///< of a GEMM, that this launch covers; any others need another
  int32_t row_tiles = 1;  ///< of a portable attention kernel, in a sequence
  Cost cost;

  // Each kernel reads one of these at most.
  FewRowsTiling few_rows;
  WarpgroupTiling warpgroups;
  DenseTiling dense;
  QueryTiling attention;
  KeyTiling keys;
};

/// One line, with the kernel's name first.
std::string to_string(const Plan& plan);

constexpr int32_t kMostKeyParts = 32;          ///< of one sequence
constexpr int32_t kMostUnevenSequences = 512;  ///< since every block reads all their lengths

/// No plan has more blocks that meet in the workspace, or over half as many spare.
constexpr int64_t max_split_blocks(int64_t multiprocessors) { return 2 * multiprocessors; }
/// The workspace's room for partial results.
constexpr int64_t partial_floats(int64_t multiprocessors) { return max_split_blocks(multiprocessors) << 15; }

/// Whether copies of 16 bytes can fetch 16-bit values that are these distances apart.
bool is_aligned(const void* data, std::initializer_list<int64_t> distances);
bool is_aligned(const Heads& heads);
bool is_aligned(const Attention& op);

/// Whether the scores need only a positive scale.
constexpr bool is_plain(const Attention& op) { return op.scale > 0 && !op.changes.any(); }

constexpr bool has_fp8_cache(const Attention& op) { return op.keys.dtype == DType::float8; }

/// Whether a warp's 16 keys can lie in two pages.
constexpr bool splits_tiles_across_pages(const Attention& op) {
  return op.pages.table && op.pages.size % kTile != 0;
}

/// Whether the GEMM is dense, is followed by no more than a GELU and a residual, and goes to aligned rows.
bool has_simple_ending(const Linear& op, const PackedWeight& weight);

/// All that a GEMM's plan depends on.
struct Product {
  PackedWeight weight;
  int64_t rows = 0;
  Phase phase = Phase::any;
  bool ends_simply = false;  ///< as `has_simple_ending`
  bool ends_block = false;   ///< as `Linear::ends_block`
  PackedWeight next_weight;  ///< optional
  bool appends = false;      ///< to a KV cache
};

/// The split-K of `Phase::decode`, which depends on nothing but the weight's shape. Prefill has none.
int32_t decode_splits(const Device& device, const PackedWeight& weight);

/// `forced` is `Context::kernel`. It is ignored if it names another op's kernel, and refused if it cannot
/// serve.
Plan plan_linear(const Device& device, const Product& product, std::string_view forced = {});
/// What the kernels for a few rows keep in shared memory beside their rings.
struct FewRowsNeeds {
  int32_t crew = 1;  ///< the warps that take a strip together, each of which leaves its own sums
  int64_t input_rows = 0;
  int64_t summed_rows = 0;
  int32_t extra_bytes = 0;  ///< after the sums
};

/// Empty if all that does not fit.
std::optional<Plan> lay_out_few_rows(const Device& device, const PackedWeight& weight,
                                     const FewRowsNeeds& needs);

/// The plans of a mixture's two projections. Experts have no split-K, so all plans give the same bits.
struct ExpertsPlan {
  Plan up;
  Plan down;
  int32_t tile_rows = 0;  ///< 0 if the tokens are so few that they are not sorted
};

/// All that those plans depend on.
struct Mixture {
  PackedWeight up;  ///< these have the strips of one expert
  PackedWeight down;
  MixtureShape shape;
  int64_t tokens = 0;
  bool reorders = false;  ///< the op has `orders`
};

/// If `forced` names a portable GEMM by tiles, that kernel serves the experts too.
ExpertsPlan plan_experts(const Device& device, const Mixture& mixture, std::string_view forced = {});
CacheLookahead plan_cache_lookahead(const RotaryAppend& op);
Plan plan_dense_tiles(const Device& device, const Product& product);
Plan plan_warpgroups(const Device& device, const Product& product, int32_t splits);
/// For a prefill whose inputs are `RoundedRows`.
Plan plan_fp8_warpgroups(const Device& device, const Product& product);
/// Whether attention has the order of `Phase::decode`, and so one of the kernels that split the keys.
bool splits_keys(const Device& device, const Attention& op, std::string_view forced = {});
Plan plan_attention(const Device& device, const Attention& op, std::string_view forced = {});

/// The floats in a row of a partial result of attention.
constexpr int32_t partial_row_floats(const Attention& op) {
  return head_bucket(op.shape.head_size) + AttentionShape::kPartialExtra;
}

/// Whether a pass over `op.shared` can come before the op's own.
bool can_share_prefixes(const Attention& op);
/// That pass, as an op whose sequences are the runs, over at most so many spans of each prefix.
Plan plan_shared_prefixes(const Device& device, const Attention& runs, int32_t spans);

/// A kernel that starts early takes whatever room there is, and two of its blocks on one multiprocessor get
/// the bandwidth of one. With this much shared memory they cannot pair up. If two kernels in a row take it,
/// the second cannot start early.
constexpr int64_t kLoneBlockBytes = kHopperSharedBytes / 2;

}  // namespace tercel::gpu
