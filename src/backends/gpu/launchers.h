// The kernels, as the host side sees them.
#pragma once

#include "backends/gpu/layouts.h"
#include "backends/gpu/plan.h"
#include "tercel/backend.h"

namespace tercel::gpu {

/// Where the blocks that share a result meet.
struct SplitSpace {
  int32_t splits = 1;
  int32_t* arrivals = nullptr;  ///< a counter for each result, zero between launches
  float* partials = nullptr;    ///< `kMaxPartialFloats` for each block
};

struct ProductParams {
  Linear op;
  PackedWeight weight;
  int32_t outputs = 0;
  bool input_is_ready = false;  ///< it has the weight's type and aligned rows, and needs no norm or gathering
  bool appends = false;  ///< the output goes through `append`, whose pairs are interleaved and not normed
  RotaryAppend append;
  int32_t strips_per_block = 0;
  SplitSpace split;
};

struct AttentionParams {
  Attention op;
  bool is_aligned = false;
  SplitSpace split;
};

struct EmbedParams {
  Embed op;
  PackedWeight table;
  PackedWeight position_table;
};

struct SampleParams {
  Sample op;
  float* scores = nullptr;  ///< room for a copy of the logits
};

/// The arrays of an `Int4Matrix`, on the device, and where to pack them.
struct PackParams {
  const uint32_t* codes = nullptr;
  const float* scales = nullptr;
  const uint8_t* zeros = nullptr;
  int64_t outputs = 0;
  int64_t inputs = 0;
  int64_t group_size = 0;
  PackedWeight weight;
};

void launch_few_rows(Stream* stream, const Plan& plan, const ProductParams& params);
void launch_tiled(Stream* stream, const Plan& plan, const ProductParams& params);
void launch_query_tiles(Stream* stream, const Plan& plan, const AttentionParams& params);
void launch_split_keys(Stream* stream, const Plan& plan, const AttentionParams& params);
void launch_warpgroups(Stream* stream, const Plan& plan, const AttentionParams& params);
void launch_padding(Stream* stream, const RemovePadding& op);
void launch_padding(Stream* stream, const RestorePadding& op);
void launch_embed(Stream* stream, const EmbedParams& params);
void launch_normalize(Stream* stream, const Normalize& op);
void launch_rotary_append(Stream* stream, const RotaryAppend& op);
void launch_sample(Stream* stream, const SampleParams& params);
void launch_pack(Stream* stream, const PackParams& params);

}  // namespace tercel::gpu
