// The sizes and layouts on which the planner and the kernels must agree.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/gpu/device.h"
#include "core/arithmetic.h"
#include "tercel/dtype.h"

namespace tercel::gpu {

/// The side of the tile that one matrix instruction covers.
constexpr int kTile = 16;

/// Copies move 16 bytes, which is this many 16-bit values.
constexpr int kVector = 8;

/// Between rows in shared memory. Eight in a row must fall in different banks: NVIDIA's are padded for that,
/// and AMD's, which have less room, are swizzled.
constexpr int shared_stride(int columns, Family family) {
  return columns + (family == Family::nvidia ? kVector : 0);
}

enum class Format : uint8_t { dense, int4 };

/// The inputs in a record.
constexpr int depth_of(Format format) { return format == Format::int4 ? 128 : 64; }

/// Kernels take a weight in *records*: a *strip* of 16 outputs by a *chunk* of inputs.
///
/// A dense weight is plain padded rows.
///
/// An int4 weight is its records one after another, strip by strip. Each holds its codes in the order in
/// which the lanes use them as the register operand of a product, then 16 scales for each of its groups, then
/// as many zeros unless all are 8. On NVIDIA that order is wgmma's too, with four strips to a warpgroup.
struct PackedWeight {
  static constexpr int kCodeBytes = kTile * depth_of(Format::int4) / 2;
  static constexpr int kGroupBytes = kTile * 2;

  std::byte* data = nullptr;
  Format format = Format::dense;
  DType dtype = DType::float16;
  int32_t strips = 0;
  int32_t chunks = 0;
  int32_t groups = 0;  ///< in a record: 1, 2 or 4
  bool has_zeros = false;
  int32_t record_bytes = 0;        ///< in shared memory, and for int4 in global memory too
  const int32_t* order = nullptr;  ///< as `Int4Matrix::order`

  static constexpr PackedWeight layout(Format format, DType dtype, int32_t outputs, int32_t inputs,
                                       int32_t groups = 1, bool has_zeros = false) {
    const int32_t record_bytes = format == Format::dense
                                     ? kTile * (depth_of(format) + kVector) * 2
                                     : kCodeBytes + groups * kGroupBytes * (has_zeros ? 2 : 1);
    return {nullptr, format,    dtype,       ceil_div(outputs, kTile), ceil_div(inputs, depth_of(format)),
            groups,  has_zeros, record_bytes};
  }

  constexpr int padded_inputs() const { return chunks * depth_of(format); }

  constexpr int64_t bytes() const {
    return int64_t{strips} * chunks * (format == Format::dense ? kTile * depth_of(format) * 2 : record_bytes);
  }
};

/// A ring of records for each warp of a block. See kernels/record_ring.h.
struct RingShape {
  static constexpr int kCopyBytes = 8;

  static constexpr int kLeastStages = 3;  ///< unless it takes bulk copies, or its copies wait in registers

  static constexpr int records_in_stage(Format format) { return format == Format::int4 ? 2 : 1; }

  constexpr int bytes(const PackedWeight& weight, int warps) const {
    return warps * stages * records_in_stage(weight.format) * weight.record_bytes;
  }
  constexpr int copies_bytes(int warps) const { return warps * stages * kCopyBytes; }

  int32_t stages = 0;
  int32_t offset = 0;  ///< in shared memory
  int32_t copies_offset = 0;
  /// For int4: so many warps take stages from one run in turn, which the memory serves best.
  int32_t turns = 1;
};

/// The product for a few rows, which stay whole in shared memory while the weights stream past.
struct FewRowsShape {
  static constexpr int kMaxRows = 8;
  static constexpr int kWarps = 8;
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
  constexpr int shared_bytes(const PackedWeight& weight) const { return stages * stage_bytes(weight); }
};

/// AMD's copies wait in registers, which are a stage of their own. RDNA has fewer, so it shares them among
/// more warps.
constexpr TiledShape tiled_shape(bool is_tall, Family family) {
  const int stages = family != Family::nvidia ? 2 : is_tall ? 3 : 4;
  return is_tall ? TiledShape{64, family == Family::rdna ? 8 : 4, stages, family}
                 : TiledShape{16, 8, stages, family};
}

/// The norm of rows that one warp can hold.
struct ShortRowsShape {
  static constexpr int kMostColumns = 1024;
  static constexpr int kWarps = 4;
  static constexpr int kBlocksPerProcessor = 4;
};

/// The head size that a kernel is built for.
constexpr int head_bucket(int head_size) { return head_size <= 64 ? 64 : round_up(head_size, 128); }

/// Attention. Warps either take 16 query rows each, or share 16 rows and take 16 keys each.
struct AttentionShape {
  /// A partial result is a head's sums, then the softmax's largest score and total, then padding.
  static constexpr int kPartialExtra = 4;

  constexpr AttentionShape(int head_size, bool split_keys, Family family)
      : head(head_bucket(head_size)),
        stride(shared_stride(head, family)),
        warps(warps_for(head, split_keys, family)),
        rows(split_keys ? kTile : warps * kTile),
        keys(split_keys ? warps * kTile : keys_for(head, family)) {}

  constexpr int shared_bytes() const { return (rows + 2 * keys) * stride * 2; }

  /// AMD's must fit 64 KB. CDNA has the registers for more rows to share their keys.
  static constexpr int warps_for(int head, bool split_keys, Family family) {
    if (split_keys) return family != Family::nvidia ? 512 / head : head < 256 ? 8 : 4;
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
};

// On Hopper, a warpgroup multiplies this many rows, and its operands lie in panels of this many columns.
constexpr int kGroupRows = 64;
constexpr int kPanelWidth = 64;
constexpr int kPanelBytes = kPanelWidth * 2;

/// The product by warpgroups, for tiles of so many rows.
struct ProductShape {
  int rows;
  int most_groups;  ///< on a multiprocessor, for their registers

  /// The inputs in a stage of the input's ring.
  constexpr int stage_depth(Format format) const { return rows >= 128 ? kPanelWidth : depth_of(format); }
  constexpr int stage_bytes(Format format) const { return rows * stage_depth(format) * 2; }
};

constexpr ProductShape product_shape(int rows) {
  return {rows, rows <= 32 ? 6 : rows == 64 ? 5 : rows == 128 ? 4 : 2};
}

/// A tile of the dense product.
struct DenseShape {
  static constexpr int kMostStages = 8;
  static constexpr int kBarrierBytes = 2 * kMostStages * 8;

  int rows;
  int columns;
  bool takes_turns = false;  ///< two warpgroups have a tile each; otherwise each has 64 rows of one

  constexpr int groups() const { return takes_turns ? 2 : rows / kGroupRows; }
  constexpr int stage_bytes() const { return (rows + columns) * kPanelBytes; }
  /// For each warp's results, on their way out.
  constexpr int outbox_bytes() const { return takes_turns || columns < 192 ? 2048 : 4096; }
  constexpr int shared_bytes(int stages) const {
    return stages * stage_bytes() + groups() * 4 * outbox_bytes() + kBarrierBytes;
  }
};

constexpr DenseShape kDenseShapes[] = {{128, 192, true}, {128, 128, true}, {128, 256}, {128, 192},
                                       {128, 128},       {128, 96},        {64, 96},   {64, 64}};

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
