#include "ops/attention_problem.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "core/arithmetic.h"

namespace tercel::testing {
namespace {

using Layout = AttentionProblem::Layout;

Ints starts_of(const Ints& lengths) {
  Ints starts(lengths.size());
  std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), 0);
  return starts;
}

int32_t largest(const Ints& values) { return values.empty() ? 0 : std::ranges::max(values); }

/// A row of `stride` for each sequence. All that lies past a length is one more page.
Ints shuffled_pages(const Ints& lengths, int32_t page_size, int32_t stride) {
  std::vector<size_t> used;
  for (size_t b = 0; b < lengths.size(); ++b) {
    for (int32_t page = 0; page * page_size < lengths[b]; ++page) used.push_back(b * stride + page);
  }
  std::ranges::shuffle(used, std::mt19937(4));
  Ints table(lengths.size() * stride, static_cast<int32_t>(used.size()));
  for (int32_t page = 0; page < std::ssize(used); ++page) table[used[page]] = page;
  return table;
}

Floats given_or_random(const Floats& given, const Ints& lengths, int64_t width, uint32_t seed) {
  return given.empty() ? random_floats(std::reduce(lengths.begin(), lengths.end()) * width, seed) : given;
}

/// Copies packed keys or values into blocks of `size` tokens. Each sequence has `table.size() / batch` of
/// them.
Heads scatter(Device& on, const AttentionProblem& problem, const Floats& packed, const Ints& table,
              int64_t size) {
  const int64_t heads = problem.shape.kv_heads;
  const int64_t channels = problem.shape.head_size;
  const bool heads_first = problem.layout != Layout::bsnh;
  Heads cache{nullptr, problem.has_fp8_cache ? DType::float8 : on.dtype(), size * heads * channels,
              heads_first ? channels : heads * channels, heads_first ? size * channels : channels};
  Floats values((largest(table) + 1) * cache.outer, NAN);
  auto from = packed.begin();
  for (size_t b = 0; b < problem.keys.size(); ++b) {
    for (int64_t t = 0; t < problem.keys[b]; ++t) {
      const int64_t block = table[b * table.size() / problem.keys.size() + t / size];
      for (int64_t h = 0; h < heads; ++h, from += channels) {
        std::copy_n(from, channels,
                    values.begin() + block * cache.outer + t % size * cache.token + h * cache.head);
      }
    }
  }
  cache.data = on.put(values, cache.dtype);
  return cache;
}

}  // namespace

Attention AttentionProblem::place(Device& on) const {
  const int64_t query_width = int64_t{shape.query_heads} * shape.head_size;
  const int64_t kv_width = int64_t{shape.kv_heads} * shape.head_size;
  const auto packed = [&](const Floats& values, int64_t width) {
    return Heads{on.put(values, on.dtype()), on.dtype(), 0, width, shape.head_size};
  };
  const Floats all_queries = given_or_random(q, queries, query_width, 1);
  const Floats all_keys = given_or_random(k, keys, kv_width, 2);
  const Floats all_values = given_or_random(v, keys, kv_width, 3);
  Attention op{.batch = static_cast<int32_t>(queries.size()),
               .shape = shape,
               .queries = packed(all_queries, query_width),
               .output = packed(Floats(all_queries.size(), NAN), query_width),
               .query_extents = {on.put(starts_of(queries)), on.put(queries), largest(queries)},
               .key_extents = {nullptr, on.put(keys), std::max(capacity, largest(keys))},
               .window = window,
               .scale = 1 / std::sqrt(static_cast<float>(shape.head_size))};
  if (layout == Layout::packed) {
    op.keys = packed(all_keys, kv_width);
    op.values = packed(all_values, kv_width);
    op.key_extents.starts = on.put(starts_of(keys));
    return op;
  }

  const int32_t size = layout == Layout::paged ? page_size : std::max(1, op.key_extents.max_length);
  const int32_t blocks = std::max(1, ceil_div(op.key_extents.max_length, size));
  Ints table(keys.size() * blocks);
  std::iota(table.begin(), table.end(), 0);
  if (layout == Layout::paged) {
    table = shuffled_pages(keys, size, blocks);
    op.pages = {on.put(table), blocks, size};
  }
  op.keys = scatter(on, *this, all_keys, table, size);
  op.values = scatter(on, *this, all_values, table, size);
  if (has_fp8_cache) {
    op.keys.scale = 0.75F;
    op.values.scale = 1.5F;
  }
  return op;
}

Floats AttentionProblem::solve(Device& on) const {
  const Attention op = place(on);
  on->attention(on.context(), op);
  return on.fetch(op.output.data, op.output.dtype);
}

}  // namespace tercel::testing
