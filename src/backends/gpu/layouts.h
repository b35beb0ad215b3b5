// The sizes and layouts on which the planner and the kernels must agree.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backends/gpu/device.h"
#include "core/arithmetic.h"
#include "core/blocks.h"
#include "core/delta_rule.h"
#include "tercel/attention.h"
#include "tercel/weights.h"

namespace tercel::gpu {

/// The side of the tile that one matrix instruction covers.
constexpr int kTile = 16;

/// Copies move 16 bytes, which is this many 16-bit values.
constexpr int kVector = 8;

/// Between rows in shared memory. Eight in a row must fall in different banks: Ampere's are padded for that,
/// and the other families', which have less room, are swizzled.
constexpr int shared_stride(int columns, Family family) {
  return columns + (family == Family::ampere ? kVector : 0);
}

/// What kernels are compiled for. Within a format, types of code differ only in how a kernel's main loop
/// expands them. `blocks` has those of GGUF's types that neither `nibbles` nor `bytes` can hold.
enum class Format : uint8_t { dense, nibbles, bytes, blocks };

/// The inputs in a record.
constexpr int depth_of(Format format) {
  return format == Format::nibbles || format == Format::blocks ? 128 : 64;
}

/// A record of `Format::blocks` has its codes, in one or two bit planes. Then come rows of 16 entries, one
/// for each output: the float16 scale of each of its blocks, their offsets, a byte of multiplier for each
/// group, and those of the offsets. Q2_K's two multipliers share a byte.
struct BlockRecord {
  static constexpr int kDepth = depth_of(Format::blocks);
  static constexpr int kPlaneBytes = kTile * kDepth / 8;  ///< for each bit of a code

  constexpr int groups() const { return kDepth / format.group(); }
  constexpr int scales() const { return format.multiplier_bits > 0 ? 1 : groups(); }
  constexpr bool shares_multiplier_bytes() const { return format.multiplier_bits == 4; }

  // Where each part starts.
  constexpr int scales_start() const { return format.bits * kPlaneBytes; }
  constexpr int offsets_start() const { return scales_start() + scales() * kTile * 2; }
  constexpr int multipliers_start() const {
    return offsets_start() + (format.has_offset ? scales() * kTile * 2 : 0);
  }
  constexpr int offset_multipliers_start() const {
    return multipliers_start() + (format.has_offset && !shares_multiplier_bytes() ? groups() * kTile : 0);
  }
  constexpr int bytes() const {
    return offset_multipliers_start() + (format.multiplier_bits > 0 ? groups() * kTile : 0);
  }

  BlockFormat format;
};

constexpr int kLargestBlockRecord = BlockRecord{format_of(BlockType::q6_k)}.bytes();

/// Kernels take a weight in *records*: a *strip* of 16 outputs by a *chunk* of inputs.
///
/// A dense weight is plain padded rows.
///
/// A quantized weight is its records one after another, strip by strip. Each holds its codes in the order in
/// which the lanes use them as the register operand of a product, then 16 scales for each of its groups, then
/// as many zeros unless all are the middle code. On NVIDIA that order is wgmma's too, with four strips to a
/// warpgroup.
struct PackedWeight {
  static constexpr int kCodeBytes = kTile * depth_of(Format::nibbles) / 2;
  static constexpr int kGroupBytes = kTile * 2;

  std::byte* data = nullptr;
  Format format = Format::dense;
  DType dtype = DType::float16;
  int32_t strips = 0;
  int32_t chunks = 0;
  int32_t groups = 0;  ///< in a record: 1, 2, 4 or 8
  bool has_zeros = false;
  int32_t record_bytes = 0;        ///< in shared memory, and if it is quantized in global memory too
  const int32_t* order = nullptr;  ///< as `QuantizedMatrix::order`
  bool expands_by_fma = false;
  CodeType code_type = CodeType::int4;
  /// A power of two. Kernels multiply by the weight over this, so their sums are in this unit.
  float unit = 1;
  BlockFormat blocks;  ///< if it came from a `BlockMatrix`
  InputRounding rounding;
  /// With FP8 inputs, each group of them has scales of its own, so its sums move to float32 before the
  /// next's.
  bool promotes = false;

  /// For `Format::blocks`, this has the largest of the records.
  static constexpr PackedWeight layout(Format format, DType dtype, int32_t outputs, int32_t inputs,
                                       int32_t groups = 1, bool has_zeros = false) {
    const int32_t record_bytes = format == Format::dense ? kTile * (depth_of(format) + kVector) * 2
                                 : format == Format::blocks
                                     ? kLargestBlockRecord
                                     : kCodeBytes + groups * kGroupBytes * (has_zeros ? 2 : 1);
    return {nullptr, format,    dtype,       ceil_div(outputs, kTile), ceil_div(inputs, depth_of(format)),
            groups,  has_zeros, record_bytes};
  }

  /// The expansions in kernels/expansions.h read a code as a number that is so many times too small. The
  /// scales are stored multiplied by this, over the `unit`.
  constexpr double gain() const {
    const bool is_float16 = dtype == DType::float16;
    if (code_type == CodeType::fp8) return is_float16 ? 0x1p8 : 0x1p120;
    if (code_type == CodeType::fp4) return is_float16 ? 0x1p14 : 0x1p126;
    if (code_type == CodeType::int4 && !expands_by_fma) return 1;
    return is_float16 ? 0x1p24 : 0x1p133;
  }

  constexpr int padded_inputs() const { return chunks * depth_of(format); }

  /// Of a dense weight.
  constexpr Matrix as_matrix(int64_t outputs) const {
    return {data, dtype, outputs, padded_inputs(), padded_inputs()};
  }

  constexpr int64_t bytes() const {
    return int64_t{strips} * chunks * (format == Format::dense ? kTile * depth_of(format) * 2 : record_bytes);
  }
};

/// Split-K: a GEMM's inputs are cut into `splits` runs of chunks. Every kernel sums a run as one chain of
/// matrix instructions, the first run starting from the bias, and then adds up the runs in order. So the
/// number of splits alone decides a result's bits. This is where a run starts.
constexpr int first_chunk_of(int split, const Divisor& splits, const PackedWeight& weight) {
  return split * weight.chunks / splits;
}

/// A ring of records for each warp of a block. See kernels/record_ring.h.
struct RingShape {
  static constexpr int kCopyBytes = 8;

  static constexpr int kLeastStages = 3;  ///< unless it takes bulk copies, or its copies wait in registers

  static constexpr int records_in_stage(Format format) {
    return format == Format::nibbles || format == Format::bytes ? 2 : 1;
  }

  constexpr int bytes(const PackedWeight& weight, int warps) const {
    return warps * stages * records_in_stage(weight.format) * weight.record_bytes;
  }
  constexpr int copies_bytes(int warps) const { return warps * stages * kCopyBytes; }

  int32_t stages = 0;
  int32_t offset = 0;  ///< in shared memory
  int32_t copies_offset = 0;
};

/// The warps that norm a row. Their number sets the order of the row's sums, so only the width may decide it.
constexpr int kMostNormWarps = 8;
constexpr int norm_warps(int64_t columns, int lanes, int values_in_lane = 16) {
  int warps = 1;
  while (warps < kMostNormWarps && int64_t{warps} * lanes * values_in_lane < columns) warps *= 2;
  return warps;
}

/// The longest rows of two branches that the smallest warps can hold while they norm them.
constexpr int kWidestJoin = kMostNormWarps * 32 * 16;

/// The GEMM for a few rows, which stay whole in shared memory while the weights stream past.
struct FewRowsShape {
  static constexpr int kMaxRows = 8;
  static constexpr int kMostWarps = 12;
};

/// The product by tiles of rows and outputs.
struct TiledShape {
  static constexpr int kStrips = 8;
  static constexpr int kOutputs = kStrips * kTile;
  static constexpr int kSumStride = kOutputs + 4;

  int rows;
  int warps;
  int stages;
  Family family;

  constexpr int stage_bytes(const PackedWeight& weight) const {
    return kStrips * weight.record_bytes + rows * shared_stride(depth_of(weight.format), family) * 2;
  }
  /// In the end the sums take the place of the stages.
  constexpr int shared_bytes(const PackedWeight& weight) const {
    return std::max(stages * stage_bytes(weight), rows * kSumStride * 4);
  }
};

/// Except on Ampere, copies wait in registers, which are a stage of their own. Where those are few, more
/// warps share them.
constexpr TiledShape tiled_shape(bool is_tall, Family family) {
  const int stages = family != Family::ampere ? 2 : is_tall ? 3 : 4;
  return is_tall ? TiledShape{64, has_few_registers(family) ? 8 : 4, stages, family}
                 : TiledShape{16, 8, stages, family};
}

/// The result of routing a batch. Pair `token * chosen + rank` is a token and its expert of that rank.
struct SortedPairs {
  float* weights = nullptr;    ///< by pair
  int32_t* members = nullptr;  ///< [experts, tokens]: each expert's pairs come first in its row, in any order
  int32_t* counts = nullptr;   ///< of each expert's pairs; zeros before and after the op
  int32_t experts = 0;
  int32_t tokens = 0;
};

/// A tile's rows are pairs of one expert. No routing needs more tiles than this.
constexpr int64_t most_expert_tiles(int64_t pairs, int64_t experts, int64_t tile_rows) {
  return std::min(pairs, pairs / tile_rows + experts);
}

/// LoRA's two products. See kernels/adapt.cu.
struct AdaptShape {
  static constexpr int kChunk = 512;      ///< the inputs that a block of the first holds at once
  static constexpr int kMostSplits = 20;  ///< of those inputs among blocks
  static constexpr int kOutputs = 256;    ///< of a block of the second

  static constexpr int splits(int64_t inputs) {
    return static_cast<int>(std::min<int64_t>(ceil_div(inputs, kChunk), kMostSplits));
  }
  /// For the first product's results, by tile, split and row.
  static constexpr int64_t partial_bytes(int64_t tiles, int64_t inputs, int64_t rank) {
    return tiles * splits(inputs) * kTile * round_up(rank, kTile) * 4;
  }
};

/// One adapter's change to a matrix, in 16 bits. The rank and the inputs are padded with zeros to whole
/// tiles.
struct PackedChange {
  const void* down = nullptr;  ///< [rank, inputs]
  const void* up = nullptr;    ///< [outputs, rank]
  int32_t rank = 0;
};

/// The norm of rows that one warp can hold.
struct ShortRowsShape {
  static constexpr int kMostColumns = 1024;
  static constexpr int kWarps = 4;
  static constexpr int kBlocksPerProcessor = 4;
};

/// The channels of a head that one thread norms and rotates, so that the smallest warp holds a whole head.
constexpr int normed_channels(int head_size) { return head_size <= 32 * kVector ? kVector : 2 * kVector; }

/// The head size that a kernel is built for.
constexpr int head_bucket(int head_size) { return head_size <= 64 ? 64 : round_up(head_size, 128); }

/// Attention. Warps either take 16 query rows each, or share the block's rows and take 16 keys each.
struct AttentionShape {
  /// A partial result is a head's sums, then the softmax's largest score and total, then padding.
  static constexpr int kPartialExtra = 4;

  static constexpr int kByLeaves = -1;  ///< the first way, but with as many keys at a time as the second

  /// `shared_tiles` is 0 or `kByLeaves` for the first way, and for the second it counts the block's tiles of
  /// rows.
  constexpr AttentionShape(int head_size, int shared_tiles, Family family)
      : head(head_bucket(head_size)),
        stride(shared_stride(head, family)),
        warps(shared_tiles == kByLeaves ? SharedPrefixes::kBestRows / kTile
                                        : warps_for(head, shared_tiles > 0, family)),
        rows((shared_tiles > 0 ? shared_tiles : warps) * kTile),
        keys(shared_tiles != 0 ? warps_for(head, true, family) * kTile : keys_for(head, family)),
        exchange_bytes(shared_tiles > 0 ? rows * (keys * 2 + 2 * warps * 4) : 0),
        parked_bytes(shared_tiles > 0 && has_few_registers(family) && head == 256
                         ? rows * (head + 4 * kPartialExtra) * 4
                         : 0) {}

  /// Keys, values and queries come first, and then what the warps exchange.
  constexpr int exchange_offset() const { return (rows + 2 * keys) * stride * 2; }
  constexpr int parked_offset() const { return exchange_offset() + exchange_bytes; }
  constexpr int shared_bytes() const { return parked_offset() + parked_bytes; }

  /// The blocks among which a shared prefix's channels are divided, so that their sums fit in the registers.
  static constexpr int prefix_slices(int head_size) { return head_size > 128 ? 2 : 1; }
  /// The most tiles of rows whose sums fit in the registers, when warps split the keys.
  static constexpr int most_shared_tiles(int head_size, bool is_general, Family family) {
    return family == Family::ampere && head_size <= 128 && !is_general ? 2 : 1;
  }
  /// All but Ampere's must fit 64 KB. CDNA has the registers for more rows to share their keys.
  static constexpr int warps_for(int head, bool split_keys, Family family) {
    if (split_keys) return family != Family::ampere ? 512 / head : head < 256 ? 8 : 4;
    return family == Family::cdna && head < 256 ? 8 : 4;
  }
  /// An RDNA lane has 256 registers, and a wide head's sums take half of them.
  static constexpr int keys_for(int head, Family family) {
    return family == Family::rdna ? 4096 / head : head < 256 ? 64 : 32;
  }

  int head;
  int stride;
  int warps;
  int rows;
  int keys;
  int exchange_bytes;  ///< for each row: its softmax weights, and each warp's largest score and total
  int parked_bytes;    ///< for the result so far, where the registers cannot hold it beside a span's
};

/// Attention over heads that are too wide for one warp's sums. See kernels/attention_wide_heads.cu.
struct WideHeadsShape {
  static constexpr int kHead = Attention::kMaxHeadSize;
  static constexpr int kWarps = 8;
  static constexpr int kMostParts = 64;  ///< of one query's keys, in decode
  static constexpr int kPartialFloats = kHead + AttentionShape::kPartialExtra;

  constexpr WideHeadsShape(bool decodes, Family family)
      : rows(decodes ? kTile : (family == Family::ampere ? 4 : 2) * kTile),
        keys(family == Family::ampere ? 2 * kTile : kTile),
        stride(shared_stride(kHead, family)) {}

  /// Keys and values come first, and then each warp's share of the scores.
  constexpr int exchange_offset() const { return 2 * keys * stride * 2; }
  constexpr int shared_bytes() const { return exchange_offset() + kWarps * kTile * keys * 4; }

  int rows;
  int keys;
  int stride;
};

/// What the chunked delta rule knows of one value head's chunk before it has the state. See
/// kernels/delta_rule_chunks.cu.
struct alignas(16) ChunkFactors {
  static constexpr int kTokens = DeltaRule::kChunk;
  static constexpr int kRows = kTokens + kTile;

  /// Two lower triangular matrices interlock here, tile by tile, with the second turned upside down.
  struct Corner {
    int row;
    int column;
  };
  static constexpr Corner solver_tile(int i, int j) { return {(i + 1) * kTile, j * kTile}; }
  static constexpr Corner scores_tile(int i, int j) {
    return {kTokens - (i + 1) * kTile, kTokens - (j + 1) * kTile};
  }

  /// Sequences' chunks are numbered with gaps, so that each sequence's first follows from its first row.
  static constexpr int64_t number_of_first(int64_t first_row, int64_t sequence) {
    return first_row / kTokens + sequence;
  }

  uint16_t triangles[kRows][kTokens];
  float decay_so_far[kTokens];   ///< from the chunk's start up to each token
  float decay_to_come[kTokens];  ///< from there to the chunk's end
};

// On Hopper, a warpgroup multiplies this many rows, and its operands lie in panels of this many columns.
constexpr int kGroupRows = 64;
constexpr int kPanelWidth = 64;
constexpr int kPanelBytes = kPanelWidth * 2;

/// The GEMM by warpgroups, for tiles of so many rows. A warpgroup takes a *slab* of 64 outputs.
struct ProductShape {
  static constexpr int kSlabStrips = kGroupRows / kTile;
  static constexpr int kMostStages = 12;
  static constexpr int kBarrierBytes = 2 * kMostStages * 8;
  /// Between rows of sums in shared memory, padded so that a warp's stores fall in different banks.
  static constexpr int kSumStride = kGroupRows + 4;

  int rows;
  int most_groups;      ///< that compute, for their registers
  bool is_fp8 = false;  ///< the inputs are, so a panel holds twice as many, and they have scales

  /// The inputs of the weights that come together.
  constexpr int chunk_depth(Format format) const { return is_fp8 ? kPanelBytes : depth_of(format); }
  constexpr int records_in_chunk(Format format) const { return chunk_depth(format) / depth_of(format); }
  /// The inputs in a stage of the ring. A chunk of weights comes with the first of its stages.
  constexpr int stage_depth(Format format) const {
    return rows >= 128 && !is_fp8 ? kPanelWidth : chunk_depth(format);
  }
  constexpr int stage_bytes(Format format) const { return rows * stage_depth(format) * (is_fp8 ? 1 : 2); }
  constexpr int stages_in_chunk(Format format) const { return chunk_depth(format) / stage_depth(format); }
  /// Of one record of each of a slab's strips.
  static constexpr int slab_bytes(const PackedWeight& weight) {
    return weight.format == Format::dense ? kGroupRows * kPanelBytes : kSlabStrips * weight.record_bytes;
  }
  /// The inputs' scales, which follow a chunk's weights.
  constexpr int scale_bytes() const { return is_fp8 ? rows * 4 : 0; }
  /// The rows of sums that a warpgroup holds in shared memory at once. A split tile must be there whole, and
  /// the largest stages need the room for a fourth.
  constexpr int stashed_rows(Format format, bool is_split) const {
    return is_split || rows < 64 ? rows : rows == 256 && (is_fp8 || format == Format::dense) ? 32 : 64;
  }
  /// Whether two blocks may share their inputs.
  constexpr bool can_share() const { return rows >= 128; }
};

constexpr ProductShape product_shape(int rows, bool is_fp8 = false) {
  return {rows, rows <= 128 ? 3 : 2, is_fp8};
}

/// A GEMM's inputs in FP8. Rows are padded with zeros to whole groups, and each 16 values are in the order in
/// which the lanes hold a record's codes: 0, 8, 1, 9, 2, 10 and so on.
struct RoundedRows {
  static constexpr int kMostInputs = 1 << 16;  ///< since a row must fit in shared memory

  static constexpr int64_t width_for(int64_t inputs) { return round_up(inputs, InputRounding::kGroup); }
  /// So that any tile's scales are there to be copied.
  static constexpr int64_t stride_for(int64_t rows) { return round_up(rows, 256); }
  static constexpr int64_t bytes_for(int64_t rows, int64_t inputs) {
    return width_for(inputs) * rows + width_for(inputs) / InputRounding::kGroup * stride_for(rows) * 4;
  }

  uint8_t* codes = nullptr;
  float* scales = nullptr;  ///< [groups, stride]; only the first group's, unless they may `vary`
  int32_t width = 0;
  int32_t stride = 0;
  bool vary = false;
};

/// A *crowded* block has so many warpgroups that each can wait for its own products, and so needs fewer
/// registers. It takes a wide 4-bit weight's few rows in one wave.
constexpr int kCrowdedGroups = 5;
constexpr bool can_crowd(Format format, int rows) { return format == Format::nibbles && rows <= 64; }

/// A projection of the experts by warpgroups. See hopper/experts.cu.
struct ExpertsShape {
  static constexpr int kRowStep = 32;  ///< a tile's products cover its rows, rounded up to this
  static constexpr int kMostRows = 128;
  static constexpr int kMostStages = 8;
  static constexpr int kMostJobs = 128;                       ///< of one block
  static constexpr int kSumStride = kTile + 4;                ///< padded as in `ProductShape`
  static constexpr int kStashBytes = kTile * kSumStride * 4;  ///< for each warp
  static constexpr int kTableBytes = 2304;                    ///< for the barriers and the jobs

  /// The warpgroups that compute. The readers of blocks need more registers.
  static constexpr int groups(Format format) { return format == Format::blocks ? 3 : 4; }
};

/// A tile of the dense product.
struct DenseShape {
  static constexpr int kMostStages = 8;
  static constexpr int kBarrierBytes = 2 * kMostStages * 8;

  int rows;
  int columns;
  bool takes_turns = false;  ///< two warpgroups have a tile each; otherwise each has 64 rows of one
  int depth = 1;  ///< chunks in a stage. A small tile multiplies one in less time than its barriers take.

  constexpr int groups() const { return takes_turns ? 2 : rows / kGroupRows; }
  constexpr int chunk_bytes(int input_rows) const { return (input_rows + columns) * kPanelBytes; }
  /// For a warp's results in 16 bits, on their way out. It takes half of the columns where all of them would
  /// cost the ring a stage, and at least one patch of floats.
  constexpr int outbox_bytes() const {
    const int held_columns = columns > (takes_turns ? 128 : 192) ? columns / 2 : columns;
    return std::max(kTile * held_columns * 2, 2048);
  }
  constexpr int bytes_beside_stages() const { return groups() * 4 * outbox_bytes() + kBarrierBytes; }
};

constexpr DenseShape kDenseShapes[] = {{128, 192, true},   {128, 128, true},   {128, 256},
                                       {128, 192},         {128, 128},         {128, 96},
                                       {64, 96, false, 2}, {64, 64, false, 2}, {64, 32, false, 4}};

/// Attention by warpgroups.
struct WarpgroupShape {
  int head;
  int groups;  ///< that compute, at most
  int keys;    ///< in a block
  int query_stages;
  int block_stages;
  bool chains;  ///< a tile's first scores start together with the last tile's last sums
  bool turns;   ///< warpgroups take turns to start their products
};

/// Changing scores takes registers, and so leaves room for fewer keys.
constexpr WarpgroupShape warpgroup_shape(int head_size, bool changes_scores) {
  switch (head_bucket(head_size)) {
    case 64: return {64, changes_scores ? 3 : 4, 64, 2, 12, true, false};
    case 128: return {128, changes_scores ? 2 : 3, 64, 2, 8, true, false};
    default: return {256, 2, 64, 1, 5, false, true};
  }
}

}  // namespace tercel::gpu
