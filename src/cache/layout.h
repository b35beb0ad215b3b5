// How a model's layers share the memory of the KV cache.
//
// Layers with the same window form a *cache group*. The groups are cut into *bundles* with equally many
// layers, and a *page* holds the keys and values of `page_size` tokens for one bundle. All pages are
// therefore the same size, and memory that one group frees can go to any other. A *block* is `page_size`
// tokens of a whole group, which take one page for each of its bundles. A model whose layers are all alike
// has one group and one bundle, so its blocks are single pages.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "tercel/dtype.h"

namespace tercel {

/// What one attention layer keeps in the KV cache.
struct LayerCacheShape {
  int32_t kv_heads = 0;
  int32_t head_size = 0;
  int32_t window = 0;  ///< the keys that a query sees, counting its own; 0 for full attention
};

struct GroupShape {
  int32_t window = 0;  ///< 0 for full attention
  int32_t bundles = 1;

  /// The first key that the query at `position` sees.
  int32_t first_visible(int32_t position) const {
    return window > 0 ? std::max(position - window + 1, 0) : 0;
  }
  /// The most blocks that `tokens` tokens occupy at once, if they are computed in chunks of `step_tokens`.
  int64_t peak_blocks(int64_t tokens, int32_t step_tokens, int32_t page_size) const;
};

class CacheLayout {
 public:
  struct Layer {
    LayerCacheShape shape;
    int32_t bundle = 0;  ///< counted through all the groups, in their order
    int32_t place = 0;   ///< among the layers of that bundle
  };

  CacheLayout(const std::vector<LayerCacheShape>& layers, DType dtype, int32_t page_size);

  const std::vector<GroupShape>& groups() const { return groups_; }
  const Layer& layer(int64_t index) const { return layers_[index]; }
  DType dtype() const { return dtype_; }
  int32_t page_size() const { return page_size_; }
  int32_t bundles() const { return static_cast<int32_t>(layers_.size()) / bundle_layers_; }

  /// The number of elements in one layer's keys in a page. Every layer gets as many as the widest one needs.
  int64_t page_stride() const { return width_ * page_size_; }
  int64_t page_bytes() const { return 2 * page_stride() * bundle_layers_ * size_of(dtype_); }

  /// The most pages that a sequence holds at once while it grows to `context` tokens.
  int64_t peak_pages(int32_t context, int32_t step_tokens) const;
  /// The longest context, up to `most`, whose `peak_pages` fit in `pages`. It is 0 if none does.
  int32_t longest_context(int64_t pages, int32_t step_tokens, int32_t most) const;

 private:
  std::vector<GroupShape> groups_;
  std::vector<Layer> layers_;
  DType dtype_;
  int32_t page_size_;
  int32_t bundle_layers_ = 0;
  int64_t width_ = 0;
};

}  // namespace tercel
