#include "cache/layout.h"

#include <map>
#include <numeric>

#include "core/arithmetic.h"

namespace tercel {

int64_t GroupShape::peak_blocks(int64_t tokens, int32_t step_tokens, int32_t page_size) const {
  const int64_t all = ceil_div(tokens, page_size);
  if (window == 0) return all;
  // At worst, the first key that a chunk sees is the last of its block.
  const int64_t visible = int64_t{window} - 1 + step_tokens;
  return std::min(all, 1 + ceil_div(visible - 1, page_size));
}

CacheLayout::CacheLayout(const std::vector<LayerCacheShape>& layers, DType dtype, int32_t page_size)
    : layers_(layers.size()), dtype_(dtype), page_size_(page_size) {
  std::map<int32_t, std::vector<size_t>> by_window;
  for (size_t i = 0; i < layers.size(); ++i) {
    by_window[layers[i].window].push_back(i);
    width_ = std::max(width_, int64_t{layers[i].kv_heads} * layers[i].head_size);
  }

  // A bundle's size divides the number of layers in every group, so that no bundle is padded with unused
  // layers. Larger bundles would need fewer block tables, but a table costs only four bytes for each page
  // that it names.
  for (const auto& [window, members] : by_window)
    bundle_layers_ = std::gcd(bundle_layers_, static_cast<int32_t>(members.size()));

  int32_t placed = 0;
  for (const auto& [window, members] : by_window) {
    groups_.push_back({window, static_cast<int32_t>(members.size()) / bundle_layers_});
    for (const size_t i : members) {
      layers_[i] = {layers[i], placed / bundle_layers_, placed % bundle_layers_};
      ++placed;
    }
  }
}

int64_t CacheLayout::peak_pages(int32_t context, int32_t step_tokens) const {
  int64_t pages = 0;
  for (const GroupShape& group : groups_)
    pages += group.bundles * group.peak_blocks(context, step_tokens, page_size_);
  return pages;
}

int32_t CacheLayout::longest_context(int64_t pages, int32_t step_tokens, int32_t most) const {
  int32_t fits = 0;
  while (fits < most) {
    const int32_t middle = std::midpoint(most, fits);  // rounds towards `most`
    if (peak_pages(middle, step_tokens) <= pages) {
      fits = middle;
    } else {
      most = middle - 1;
    }
  }
  return fits;
}

}  // namespace tercel
