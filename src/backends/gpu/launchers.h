// The kernels, as the host side sees them.
#pragma once

#include "backends/gpu/layouts.h"
#include "backends/gpu/plan.h"
#include "core/adapter_ops.h"
#include "core/experts.h"
#include "core/model_ops.h"
#include "parallel/shard.h"
#include "tercel/backend.h"

namespace tercel::gpu {

/// Where the blocks that share a result meet.
struct SplitSpace {
  int32_t* arrivals = nullptr;  ///< a counter for each result, zero between launches
  float* partials = nullptr;
};

struct ProductParams {
  static constexpr int kFinishedAtOnce = 4;  ///< neighbouring outputs, by one thread
  Linear op;
  PackedWeight weight;
  PackedWeight next_weight;
  int32_t outputs = 0;
  bool input_is_ready = false;  ///< it has the weight's type and aligned rows, and needs no norm or gathering
  bool input_is_plain = false;  ///< as `NormalizeParams::is_plain`
  bool output_is_whole = false;  ///< each thread's outputs all exist, and are aligned
  bool appends = false;  ///< the output goes through `append`, whose pairs are interleaved and not normed
  RotaryAppend append;
  Divisor head_size;
  Divisor splits;
  FewRowsTiling few_rows;
  WarpgroupTiling warpgroups;
  CacheLookahead lookahead;
  bool appends_simply = false;  ///< all is whole, in the weight's type or FP8, and both caches are alike
  SplitSpace split;
  RoundedRows rounded;  ///< takes the place of the input, if the tiling `is_fp8`
};

/// Makes a GEMM one projection of all the experts. Its output has a row for each pair, padded to whole
/// vectors.
struct ExpertProjection {
  int32_t strips = 0;  ///< of one expert; 0 for a plain GEMM
  Divisor sharers;     ///< the neighbouring pairs that read one row of the input
  Gating gating;       ///< if the GEMM is gated
  // These are for the kernels by tiles.
  SortedPairs sorted;
  Divisor tile_rows;  ///< at most
};

struct RouteParams {
  Routing routing;
  const float* logits = nullptr;  ///< [tokens, experts]
  const float* choice_bias = nullptr;
  const float* expert_scales = nullptr;

  // These are for `launch_route` only.
  SortedPairs sorted;
  const int32_t* orders = nullptr;  ///< optional: with them, each pair gets a `reordered` row of `normed`
  Matrix normed;
  Matrix reordered;
};

/// One projection of a few tokens' experts. Unless it is gated, its results are weighed and accumulated.
struct FewExpertsParams {
  ProductParams product;
  ExpertProjection projection;
  RouteParams route;
};

struct AddResultsParams {
  Matrix results;  ///< with a row for each pair
  SortedPairs sorted;
  int32_t chosen = 0;
  Matrix output;
  bool accumulate = false;
};

struct AdaptParams {
  Adapt op;  ///< its input has the adapters' type, and aligned rows
  const PackedChange* changes = nullptr;
  int32_t rank = 0;  ///< the largest
  int32_t splits = 0;
  float* partials = nullptr;
};

/// The partial results for the spans of shared prefixes. One launch writes them, and the next starts from
/// them.
struct PrefixResults {
  Heads first_span;  ///< by query and head
  int64_t span_floats = 0;
  int32_t spans = 0;  ///< that there is room for; each sequence reads any others for itself
  Divisor tiles;      ///< of rows, in all the runs
};

struct AttentionParams {
  Attention op;
  bool is_aligned = false;
  SplitSpace split;

  // For the portable kernels.
  Divisor group;  ///< the query heads of a KV head
  Divisor row_tiles;
  Divisor kv_heads;
  Divisor strands;  ///< `row_tiles * kv_heads`
  Divisor splits;
  KeyTiling keys;
  int32_t backwards_from = 0;  ///< the last block, if the grid runs backwards
  PrefixResults prefix;
};

struct WidenParams {
  Attention op;  ///< with an FP8 cache
  Heads keys;    ///< these receive each sequence's, from its first key on
  Heads values;
  int32_t* lengths = nullptr;
};

struct WideHeadsParams {
  Attention op;
  bool decodes = false;
  int32_t group = 0;          ///< the query heads of a KV head
  int32_t tiles = 0;          ///< of rows, for each KV head of a sequence
  float* partials = nullptr;  ///< optional, in decode: each part of a query's keys then has its own block
};

struct DeltaStepParams {
  DeltaRule op;
  int32_t resident_blocks = 0;
};

struct DeltaChunkParams {
  DeltaRule op;
  int32_t chunks = 0;               ///< with the gaps between their numbers
  Matrix convolved;                 ///< the queries, keys and values, ready for the rule
  ChunkFactors* factors = nullptr;  ///< [chunks, value heads]
};

struct NormalizeParams {
  Normalize op;
  const int32_t* order = nullptr;  ///< optional: the column of the input for each of the output
  bool is_plain = false;     ///< it norms aligned float32 rows in order, into 16 bits unless it accumulates
  int32_t short_blocks = 0;  ///< if the kernel for short rows of 16 bits serves
  bool releases_early = false;  ///< the next kernel may start before the previous one has finished
};

struct RoundParams {
  NormalizeParams staging;  ///< into 16 bits; of its output, only the type and the rows count
  bool is_ready = false;    ///< as `ProductParams::input_is_ready`
  InputRounding rounding;
  RoundedRows rounded;
};

struct EmbedParams {
  static constexpr int kWidestNorm = 8192;

  Embed op;  ///< if it has no tokens, the table has just the rows that are wanted
  Matrix table;
  Matrix position_table;
  Matrix type_table;
};

struct ExpandParams {
  Embed op;
  PackedWeight table;
  Matrix rows;  ///< receives one for each token, in the table's `unit`
};

/// What the sampler knows of a run of tokens without reading them again.
struct alignas(16) Segment {
  static constexpr int kTokens = 256;

  float best;
  int32_t likeliest;
  float mass;     ///< of the softmax, with the best as 1
  int32_t drawn;  ///< if no filter were to exclude it
};

struct SampleParams {
  Sample op;
  int32_t segments = 0;          ///< in a row
  Segment* summaries = nullptr;  ///< for each row: of its logits, then of its scores
  float* scores = nullptr;       ///< the logits after masks and penalties, in the rows that have any
};

/// For rounding a dense output layer to int8, with a scale for each chunk. See kernels/screen.cu.
struct ScreenParams {
  static constexpr float kLargestScale = 0.12F;  ///< larger weights are clipped, which widens their radius

  Matrix head;
  float unit = 1;             ///< of the int8 weight
  float stored_gain = 1;      ///< by which it multiplies the scales before it rounds them
  uint32_t* codes = nullptr;  ///< these two are as in a `QuantizedMatrix`
  float* scales = nullptr;
  float* radii = nullptr;
};

struct RefineParams {
  SampleParams estimated;  ///< already summarized
  SampleParams exact;
  PackedWeight head;
  Divisor splits;  ///< of its GEMM, in `Phase::decode`
  /// For each token: its estimate is within so many times the state's Euclidean length of its logit.
  const float* radii = nullptr;
};

struct TransferParams {
  static constexpr size_t kMostBytes = 64 << 10;

  uint32_t* to = nullptr;
  const uint32_t* from = nullptr;
  int32_t words = 0;
};

/// A sum through the ranks' memory. Each block always takes the same values, so it needs to meet only the
/// block of its own index on each rank. It counts its *turns* on the device, which lets a graph replay the
/// kernel.
struct PeerSumParams {
  static constexpr int kMostBlocks = 64;
  static constexpr int kBlockValues = 1024;  ///< at a time

  /// What starts a rank's peer memory. Its inboxes follow, as [turn % 2, sender, value].
  struct Flags {
    uint32_t arrived[kMostBlocks][Shard::kMostRanks];  ///< each sender's latest turn
    uint32_t turns[kMostBlocks];
  };

  Flags* memory[Shard::kMostRanks] = {};
  Shard shard;
  int32_t inbox_values = 0;
  const uint32_t* is_aborted = nullptr;  ///< in pinned memory
  const float* part = nullptr;
  float* output = nullptr;
  int32_t values = 0;
  bool accumulate = false;
};

/// The arrays of a `QuantizedMatrix` or a `BlockMatrix`, on the device, and where to pack them.
struct PackParams {
  const uint32_t* codes = nullptr;
  const float* scales = nullptr;
  const uint8_t* zeros = nullptr;
  int64_t outputs = 0;
  int64_t inputs = 0;
  int64_t group_size = 0;
  PackedWeight weight;
  const std::byte* blocks = nullptr;
  BlockType block_type = BlockType::q4_0;
};

/// Z[i][j] = sum over k of X[i][k] * Y[j][k]
struct ProbeTiles {
  float x[kTile][kTile];
  float y[kTile][kTile];
  float z[kTile][kTile];
};

void launch_probe(Stream* stream, DType dtype, ProbeTiles* tiles);
void launch_few_rows(Stream* stream, const Plan& plan, const ProductParams& params);
void launch_tiled(Stream* stream, const Plan& plan, const ProductParams& params,
                  const ExpertProjection& experts = {});
void launch_few_experts(Stream* stream, const Plan& plan, const FewExpertsParams& params);
void launch_expert_warpgroups(Stream* stream, const Plan& plan, const ProductParams& params,
                              const ExpertProjection& experts);
void launch_route(Stream* stream, const RouteParams& params);
void launch_add_results(Stream* stream, const AddResultsParams& params);
void launch_warpgroups(Stream* stream, const Plan& plan, const ProductParams& params);
void launch_round_rows(Stream* stream, const RoundParams& params);
void launch_fp8_warpgroups(Stream* stream, const Plan& plan, const ProductParams& params);
void launch_dense_tiles(Stream* stream, const Plan& plan, const ProductParams& params);
void launch_adapt(Stream* stream, const AdaptParams& params);
void launch_widen_cache(Stream* stream, const WidenParams& params);
void launch_query_tiles(Stream* stream, const Plan& plan, const AttentionParams& params);
void launch_shared_prefix(Stream* stream, const Plan& plan, const AttentionParams& params);
void launch_split_keys(Stream* stream, const Plan& plan, const AttentionParams& params);
void launch_mapped_split_keys(Stream* stream, const Plan& plan, const AttentionParams& params);
void launch_warpgroups(Stream* stream, const Plan& plan, const AttentionParams& params);
void launch_wide_heads(Stream* stream, const WideHeadsParams& params);
void launch_delta_step(Stream* stream, const DeltaStepParams& params);
void launch_chunk_factors(Stream* stream, const DeltaChunkParams& params);
void launch_chunk_scan(Stream* stream, const DeltaChunkParams& params);
void launch_warpgroup_scan(Stream* stream, const DeltaChunkParams& params);
void launch_padding(Stream* stream, const RemovePadding& op);
void launch_padding(Stream* stream, const RestorePadding& op);
void launch_expand_rows(Stream* stream, const ExpandParams& params);
void launch_embed(Stream* stream, const EmbedParams& params);
void launch_normalize(Stream* stream, const NormalizeParams& params);
void launch_join_branches(Stream* stream, const JoinBranches& op);
void launch_combine(Stream* stream, const Combine& op);
void launch_pool(Stream* stream, const Pool& op);
void launch_rotary_append(Stream* stream, const RotaryAppend& op);
/// It follows the append's own projection. See `suits_normed_append` for what it takes.
void launch_normed_append(Stream* stream, const RotaryAppend& op);
void launch_summarize(Stream* stream, const SampleParams& params);
void launch_refine(Stream* stream, const RefineParams& params);
void launch_choose(Stream* stream, const SampleParams& params);
void launch_round_head(Stream* stream, const ScreenParams& params);
void launch_peer_sum(Stream* stream, const PeerSumParams& params);
void launch_transfer(Stream* stream, const TransferParams& params);
void launch_quantize(Stream* stream, const Quantize& op);
void launch_dequantize(Stream* stream, const Dequantize& op);
void launch_pack(Stream* stream, const PackParams& params);

}  // namespace tercel::gpu
