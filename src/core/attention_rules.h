// Rules of attention.h that the CPU and GPU kernels share. The reference states those of attention and
// appending again.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/portable.h"
#include "tercel/attention.h"

namespace tercel {

/// The integers from `begin` up to, but without, `end`.
struct Range {
  int32_t begin;
  int32_t end;

  constexpr int32_t size() const { return end - begin; }
};

/// Returns `holds`, and reports the fault if it does not.
TERCEL_PORTABLE bool verify(bool holds, Status* status, Status fault) {
  if (!holds && status && *status == Status::ok) *status = fault;
  return holds;
}

TERCEL_PORTABLE bool is_below(int32_t index, int32_t count) {
  return static_cast<uint32_t>(index) < static_cast<uint32_t>(count);
}

TERCEL_PORTABLE int64_t offset_in(const Heads& heads, int32_t outer, int32_t token, int32_t head) {
  return outer * heads.outer + token * heads.token + head * heads.head;
}

TERCEL_PORTABLE int64_t offset_in(const ScoreStrides& strides, int32_t sequence, int32_t head,
                                  int32_t query) {
  return sequence * strides.sequence + head * strides.head + query * strides.query;
}

/// A token's place in a cache.
struct Place {
  int32_t outer;
  int32_t token;
};

/// It is for the caller to check `outer` against `pages.count`.
TERCEL_PORTABLE Place place_of(const Pages& pages, int32_t sequence, int32_t token) {
  if (!pages.table) return {sequence, token};
  const int32_t size = pages.size;
  const int32_t page = size == 0 ? 0 : (size & (size - 1)) == 0 ? token >> log2_of_power(size) : token / size;
  return {pages.table[sequence * pages.stride + page], token - page * size};
}

/// One sequence of an attention op.
struct AttentionSequence {
  AttentionSequence() = default;

  TERCEL_PORTABLE AttentionSequence(const Attention& op, int32_t index) : index(index) {
    const Pages& pages = op.pages;
    const bool is_paged = pages.table && pages.size > 0;
    const Range query_tokens = tokens_of(op, op.query_extents, index);
    const Range key_tokens = tokens_of(op, op.key_extents, index, is_paged && pages.stride != 0);
    first_query = query_tokens.begin;
    queries = query_tokens.size();
    first_key = key_tokens.begin;
    keys = verify(!is_paged || first_key % pages.size == 0, op.status, Status::bad_length) ? key_tokens.size()
                                                                                           : 0;
    first_position = op.window.top_left ? 0 : keys - queries;
  }

  TERCEL_PORTABLE static Range tokens_of(const Attention& op, const Extents& extents, int32_t index,
                                         bool from_zero = false) {
    int64_t start = extents.starts ? extents.starts[index] : 0;
    int64_t length = extents.max_length - start;
    if (extents.lengths) length = int64_t{extents.lengths[index]} + extents.appended;
    if (extents.ends) length = extents.ends[index] - start + extents.appended;
    if (from_zero) start = 0;
    const bool fits =
        start >= 0 && length >= 0 && length <= extents.max_length && start + length <= extents.capacity;
    if (!verify(fits, op.status, Status::bad_length)) return {0, 0};
    return {static_cast<int32_t>(start), static_cast<int32_t>(start + length)};
  }

  /// The keys that a query sees. The range is empty, or backwards, if there are none.
  TERCEL_PORTABLE Range visible(const Window& window, int32_t query) const {
    const int32_t position = first_position + query;
    return {std::max(0, position - window.left), std::min(keys, position + window.right + 1)};
  }

  /// The offset of a head in the queries, the output or the log-sum-exp.
  TERCEL_PORTABLE int64_t query_offset(const Heads& heads, int32_t query, int32_t head) const {
    return offset_in(heads, index, first_query + query, head);
  }

  /// A page that does not exist is read as the first.
  TERCEL_PORTABLE Place key_place(const Attention& op, int32_t key) const {
    Place place = place_of(op.pages, index, first_key + key);
    if (!verify(is_below(place.outer, op.pages.count), op.status, Status::bad_page)) place.outer = 0;
    return place;
  }

  int32_t index;
  int32_t first_query;
  int32_t queries;
  int32_t first_key;
  int32_t keys;
  int32_t first_position;  ///< of the first query, among the keys
};

/// Where one of `RotaryAppend`'s tokens goes.
struct AppendedToken {
  TERCEL_PORTABLE AppendedToken(const RotaryAppend& op, int64_t row)
      : sequence(static_cast<int32_t>(row / op.tokens)), token(static_cast<int32_t>(row % op.tokens)) {
    int32_t past = op.past_lengths ? op.past_lengths[sequence] : op.past_length;
    is_stored = verify(past >= 0, op.status, Status::bad_length) &&
                verify(past <= op.capacity - op.tokens, op.status, Status::cache_full);
    if (!is_stored) past = 0;
    if (op.slots) {
      const int32_t slot = op.slots[row];
      place = {slot / op.pages.size, slot % op.pages.size};
      is_stored = slot >= 0;
    } else if (is_stored) {
      place = place_of(op.pages, sequence, past + token);
    }
    is_stored = is_stored && op.keys.data &&
                verify(is_below(place.outer, op.pages.count), op.status, Status::bad_page);

    key_position = op.positions ? op.positions[row] : past + token;
    query_position = op.positions || op.queries_advance ? key_position : past;
    if (op.rotary.size > 0 &&
        !verify(is_below(key_position, op.rotary.positions), op.status, Status::bad_position)) {
      key_position = query_position = 0;
      is_stored = false;
    }
  }

  int32_t sequence;
  int32_t token;
  int32_t query_position;
  int32_t key_position;
  Place place{};
  bool is_stored;
};

/// The real tokens in one of `RemovePadding`'s sequences.
TERCEL_PORTABLE int32_t real_length(const RemovePadding& op, int32_t sequence) {
  const int32_t length = op.lengths[sequence];
  return verify(length >= 0 && length <= op.padded.rows / op.batch, op.status, Status::bad_length) ? length
                                                                                                   : 0;
}

}  // namespace tercel
