// Attention, and the ops that prepare its inputs. As in ops.h, pointers are on the device and strides count
// elements.
#pragma once

#include <cstdint>
#include <limits>

#include "tercel/ops.h"

namespace tercel {

/// What an op found wrong among lengths and indices that the host cannot see. It touches nothing out of
/// bounds, and reports the first fault through its optional `status`, which only the caller ever sets back to
/// `ok`. Memory from `Backend::allocate_staging` serves, and can be read without a copy.
enum class Status : int32_t { ok, bad_length, bad_page, cache_full, bad_position };

/// Throws `InvalidArgument`, naming the fault, unless the status is `ok`.
void throw_if_failed(Status status);

/// No length, window or position reaches this.
constexpr int32_t kUnbounded = 1 << 30;

/// A tensor of heads. Each head's channels are contiguous, and `outer` steps over sequences or pages.
struct Heads {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t outer = 0;
  int64_t token = 0;
  int64_t head = 0;
  /// Only `float8` has one: each code stands for its value times this. Larger values are stored as 448 times
  /// it.
  float scale = 1;
};

struct HeadShape {
  int32_t query_heads = 0;
  int32_t kv_heads = 0;  ///< query head h reads KV head h / (query_heads / kv_heads)
  int32_t head_size = 0;
};

/// Which tokens belong to each sequence of a batch. A sequence whose extent is out of bounds counts as empty.
struct Extents {
  const int32_t* starts = nullptr;   ///< optional: without it, all start at token 0
  const int32_t* lengths = nullptr;  ///< optional: without it or `ends`, all end at token `max_length`
  int32_t max_length = 0;
  const int32_t* ends = nullptr;  ///< instead of `lengths`; for cumulative offsets, `starts + 1`
  int32_t appended = 0;           ///< is added to each of `lengths` or `ends`
  int32_t capacity = kUnbounded;  ///< no sequence may end beyond this token
};

/// Where a cache keeps sequence b.
///   With no table:   at b, along `Heads::outer`.
///   With size 0:     at table[b * stride].
///   With a stride:   its token t is in page table[b * stride + t / size], whatever `Extents::starts` says.
///                    The table has a whole row for each sequence.
///   With stride 0:   the table lists every sequence's pages, and each starts at a multiple of `size`.
///                    To append to several of those takes `RotaryAppend::slots`.
struct Pages {
  const int32_t* table = nullptr;
  int64_t stride = 0;
  int32_t size = 0;
  int32_t count = kUnbounded;  ///< every entry that is used must be less than this
};

/// A query at position p sees the keys from p - left to p + right.
struct Window {
  int32_t left = kUnbounded;
  int32_t right = kUnbounded;
  bool top_left = false;  ///< the first query is at the first key; otherwise the last is at the last
};

/// A value for each sequence, query head, query and key. Keys are contiguous, and a stride of 0 broadcasts.
struct ScoreStrides {
  int64_t sequence = 0;
  int64_t head = 0;
  int64_t query = 0;
};

/// Changes to the scaled scores, all optional, in the order in which they apply.
struct ScoreChanges {
  float softcap = 0;                    ///< if positive, a score s becomes softcap * tanh(s / softcap)
  const float* alibi_slopes = nullptr;  ///< one for each query head; adds -slope * |p - key|
  int64_t alibi_stride = 0;             ///< between sequences
  const void* bias = nullptr;           ///< is added
  DType bias_dtype = DType::float32;
  ScoreStrides bias_strides;
  const uint8_t* mask = nullptr;  ///< 0 removes a key, even if its score is NaN
  ScoreStrides mask_strides;

  constexpr bool any() const { return softcap > 0 || alibi_slopes || bias || mask; }
};

/// Names runs of neighbouring sequences that start with the same keys and values, which a GPU then reads once
/// for the whole run. It changes no result. The queries must be packed and have a `capacity`, the keys be
/// packed or their pages listed with a stride of 0, and every query of a run must see all of its prefix.
struct SharedPrefixes {
  static constexpr int32_t kMultiple = 1024;  ///< of which each prefix's length is one
  static constexpr int32_t kBestRows = 64;    ///< a run's queries, times the query heads of a KV head

  int32_t count = 0;                 ///< of runs, some of which may be empty
  Extents queries;                   ///< of each run
  Extents keys;                      ///< of each run's prefix
  const int32_t* lengths = nullptr;  ///< for each sequence of the op: that of its run's prefix, or 0
};

/// output = softmax(scale * Q K^T) V. A query that sees no key gets zeros, and a log-sum-exp of minus
/// infinity. Slots past a sequence's length may hold anything, NaN included.
struct Attention {
  static constexpr int32_t kMaxHeadSize = 512;
  /// On a GPU, a larger head must be aligned to 16 bytes, and takes no `changes`.
  static constexpr int32_t kMaxGeneralHeadSize = 256;

  int32_t batch = 0;
  HeadShape shape;
  Heads queries;
  Heads keys;
  Heads values;
  Heads output;
  Extents query_extents;  ///< of the output and the log-sum-exp too
  Extents key_extents;    ///< of the values too
  Pages pages;
  Window window;
  float scale = std::numeric_limits<float>::quiet_NaN();  ///< must be set: usually to 1 / sqrt(head size)
  ScoreChanges changes;
  const float* sinks = nullptr;  ///< optional: for each query head, one more score, whose value is zero
  Heads log_sum_exp;             ///< optional: float32 with one channel, in natural logarithms
  Status* status = nullptr;
  /// The order of the sums follows the keys' indices. So a caller that leaves out the keys before a window
  /// keeps a result's bits only by leaving out a multiple of `SharedPrefixes::kMultiple`.
  Phase phase = Phase::any;
  SharedPrefixes shared;  ///< optional
  /// A promise that lets a GPU start sooner: the op just ahead on the stream is `rotary_append` or
  /// `project_qkv`, for these queries' own tokens, which are the last of their sequences.
  bool follows_append = false;
  /// A promise that lets a GPU start sooner: the op just ahead on the stream writes none of the extents.
  bool has_final_extents = false;
};

/// Rotates the first `size` channels of a head in pairs.
struct Rotary {
  const void* cosines = nullptr;  ///< [positions, size / 2]
  const void* sines = nullptr;
  int64_t stride = 0;        ///< between positions
  int32_t size = 0;          ///< 0 for no rotation
  bool interleaved = false;  ///< pairs are (2i, 2i + 1), rather than (i, i + size / 2)
  DType dtype = DType::float32;
  int32_t positions = kUnbounded;
};

/// Norms and rotates new queries and keys, and writes the keys and their values to a cache. A sequence that
/// would pass the cache's capacity writes nothing to it.
struct RotaryAppend {
  int32_t batch = 1;
  int32_t tokens = 0;  ///< in each sequence
  HeadShape shape;
  Heads queries;          ///< optional
  Heads rotated_queries;  ///< may be `queries`
  Heads keys;             ///< optional
  Heads values;
  Norm query_norm;  ///< over one head
  Norm key_norm;
  Rotary rotary;

  Heads key_cache;
  Heads value_cache;
  Pages pages;
  int32_t capacity = kUnbounded;          ///< tokens that a sequence can hold
  const int32_t* past_lengths = nullptr;  ///< optional: without it, all hold `past_length` so far
  int32_t past_length = 0;
  bool queries_advance = true;  ///< otherwise all of a sequence's queries take its first new position

  /// Optional, one for each token: these overrule what follows from the past lengths and the table.
  const int32_t* positions = nullptr;
  const int32_t* slots = nullptr;  ///< page * pages.size + place in the page; negative to store nothing
  Status* status = nullptr;

  /// An optional hint, which changes no result: the next op is decode attention over so many sequences of
  /// this cache, whose table has a stride of 0. A GPU may read their starts and lengths while the op ahead
  /// still runs.
  int32_t next_batch = 0;
  Extents next_keys;

  Norm value_norm;  ///< over one head
};

/// Packs the real tokens of sequences that are padded on the right.
struct RemovePadding {
  Matrix padded;  ///< `batch` sequences, all as long
  int32_t batch = 0;
  const int32_t* lengths = nullptr;
  Matrix packed;               ///< rows past the real tokens are left alone
  int32_t* origins = nullptr;  ///< a row of `padded` for each: the real ones in order, then the padding
  int32_t* starts = nullptr;   ///< batch + 1 cumulative lengths
  int32_t* longest = nullptr;  ///< optional
  Status* status = nullptr;
};

/// padded[origins[i]] = packed[i], or zeros once i is past the packed rows.
struct RestorePadding {
  Matrix packed;
  const int32_t* origins = nullptr;
  Matrix padded;
  Status* status = nullptr;
};

}  // namespace tercel
