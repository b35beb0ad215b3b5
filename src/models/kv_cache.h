#pragma once

#include "models/architecture.h"
#include "tercel/backend.h"

namespace tercel {

/// Keys and values as [layer, keys or values, page, KV head, token, channel]. One head of one page is thus a
/// contiguous tile, which a single bulk copy can fetch.
class KvCache {
 public:
  static int64_t bytes_per_token(const Architecture& model, DType dtype) {
    return 2 * std::ssize(model.layers) * model.kv_width() * size_of(dtype);
  }

  KvCache(Backend& backend, const Architecture& model, DType dtype, int32_t pages, int32_t page_size)
      : memory_(backend.allocate(bytes_per_token(model, dtype) * pages * page_size)),
        layout_{.dtype = dtype,
                .outer = model.kv_width() * page_size,
                .token = model.heads.head_size,
                .head = int64_t{model.heads.head_size} * page_size},
        pages_(pages),
        page_size_(page_size) {}

  int32_t pages() const { return pages_; }
  int32_t page_size() const { return page_size_; }
  size_t bytes() const { return memory_.size(); }

  Heads keys(int64_t layer) const { return part(2 * layer); }
  Heads values(int64_t layer) const { return part(2 * layer + 1); }

 private:
  Heads part(int64_t index) const {
    Heads heads = layout_;
    heads.data = memory_.data() + index * pages_ * layout_.outer * size_of(layout_.dtype);
    return heads;
  }

  Buffer memory_;
  Heads layout_;
  int32_t pages_;
  int32_t page_size_;
};

}  // namespace tercel
