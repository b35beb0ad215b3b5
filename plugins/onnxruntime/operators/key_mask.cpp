#include "operators/key_mask.h"

#include <algorithm>
#include <limits>

#include "operators/operand.h"

namespace tercel::onnx {
namespace {

/// A score this low has no weight beside any that a model gives.
constexpr float kNegligible = -10000;

/// 1 for each key that is kept, and 0 for the rest: [batch, keys], or [batch, queries, keys].
std::vector<int32_t> kept_keys(const Tensor& mask, int64_t batch, int32_t queries, int32_t keys) {
  if (mask.shape.size() > 1) {
    mask.expect(mask.shape.size() == 2 ? Shape{batch, keys} : Shape{batch, queries, keys});
    std::vector<int32_t> kept =
        mask.integers(std::numeric_limits<int32_t>::min(), std::numeric_limits<int32_t>::max());
    for (int32_t& flag : kept) flag = flag > 0 ? 1 : 0;
    return kept;
  }
  // The ends, and then either the starts, or offsets that add nothing to them.
  const int64_t count = mask.count();
  require(count == batch || count == 2 * batch || count == 3 * batch + 2, "{} has {} values for {} sequences",
          mask.name, count, batch);
  Tensor used = mask;
  used.shape = {count == 2 * batch ? count : batch};
  const std::vector<int32_t> bounds = used.integers(0, keys);
  std::vector<int32_t> kept(batch * keys);
  for (int64_t b = 0; b < batch; ++b) {
    const int32_t start = count == 2 * batch ? std::min(bounds[batch + b], bounds[b]) : 0;
    std::fill_n(kept.begin() + b * keys + start, bounds[b] - start, 1);
  }
  return kept;
}

/// Empty unless each sequence keeps some keys, and only its first.
std::vector<int32_t> as_lengths(const std::vector<int32_t>& kept, int32_t keys) {
  std::vector<int32_t> lengths;
  for (auto row = kept.begin(); row != kept.end(); row += keys) {
    if (*row == 0 || !std::is_sorted(row, row + keys, std::greater{})) return {};
    lengths.push_back(static_cast<int32_t>(std::count(row, row + keys, 1)));
  }
  return lengths;
}

}  // namespace

void add_masks(Call& call, Attention& op, const Tensor& mask, float filter, const Tensor& bias) {
  const int32_t queries = op.query_extents.max_length;
  const int32_t keys = op.key_extents.max_length;
  if (!mask || mask.count() == 0 || (mask.shape.size() == 2 && mask.shape[1] == 1))
    return add_bias(op, bias);  // the last only holds a place
  const std::vector<int32_t> kept = kept_keys(mask, op.batch, queries, keys);
  if (std::ranges::count(kept, 0) == 0) return add_bias(op, bias);

  if (const auto lengths = as_lengths(kept, keys);
      std::ssize(lengths) == op.batch && filter <= kNegligible && !bias) {
    op.key_extents.lengths = call.upload(lengths);
    return;
  }
  std::vector<float> penalties(kept.size());
  // The kernels scale a score by log2(e), which the lowest float would not survive.
  std::ranges::transform(kept, penalties.begin(),
                         [&](int32_t flag) { return flag == 1 ? 0 : std::max(filter, -1e38F); });
  Tensor added;
  added.type = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
  added.shape = {op.batch, 1, mask.shape.size() == 3 ? queries : 1, keys};
  added.data = const_cast<std::byte*>(reinterpret_cast<const std::byte*>(call.upload(penalties)));
  if (!bias) return add_bias(op, added);
  const Tensor sum = call.temporary(broadcast(added.shape, bias.shape), added.type);
  call.combine(added, bias, sum);
  add_bias(op, sum);
}

}  // namespace tercel::onnx
