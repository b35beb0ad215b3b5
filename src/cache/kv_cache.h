#pragma once

#include <array>
#include <span>
#include <utility>

#include "cache/layout.h"
#include "tercel/backend.h"

namespace tercel {

/// One step's block tables and slot mapping, for one bundle of layers. The arrays are on the device.
struct StepTable {
  const int32_t* pages = nullptr;  ///< the block tables of all the sequences, end to end
  const int32_t* slots = nullptr;  ///< where each new token is stored, as in `RotaryAppend::slots`
  /// The range of each sequence's keys, for the step's decode batch and then for its prefill batch. Their
  /// starts count tokens along `pages`. Under a sliding window they leave out old keys, so a key's index is
  /// not its position.
  std::array<Extents, 2> keys;
  Extents shared_keys;  ///< as `SharedPrefixes::keys`, if the step has any and the layers have no window
};

/// All that one layer's ops need in order to append to the KV cache and attend over it, in one step.
struct LayerCache {
  Heads keys;
  Heads values;
  Pages pages;
  const int32_t* slots = nullptr;
  std::array<Extents, 2> key_extents;  ///< as `StepTable::keys`
  Extents shared_keys;
};

/// The KV cache's memory, as [layer of a bundle, keys or values, page, KV head, token, channel]. One head of
/// one page is thus a contiguous tile, which a single bulk copy can fetch.
class KvCache {
 public:
  KvCache(Backend& backend, CacheLayout layout, int32_t pages)
      : layout_(std::move(layout)), pages_(pages), memory_(backend.allocate(layout_.page_bytes() * pages)) {}

  const CacheLayout& layout() const { return layout_; }
  size_t bytes() const { return memory_.size(); }

  /// `tables` has one entry for each of the layout's bundles.
  LayerCache layer(int64_t index, std::span<const StepTable> tables) const {
    const CacheLayout::Layer& layer = layout_.layer(index);
    const StepTable& table = tables[layer.bundle];
    return {.keys = plane(2 * layer.place, layer.shape.head_size),
            .values = plane(2 * layer.place + 1, layer.shape.head_size),
            .pages = {.table = table.pages, .size = layout_.page_size(), .count = pages_},
            .slots = table.slots,
            .key_extents = table.keys,
            .shared_keys = table.shared_keys};
  }

 private:
  Heads plane(int64_t index, int64_t head_size) const {
    return {.data = memory_.data() + index * pages_ * layout_.page_stride() * size_of(layout_.dtype()),
            .dtype = layout_.dtype(),
            .outer = layout_.page_stride(),
            .token = head_size,
            .head = head_size * layout_.page_size()};
  }

  CacheLayout layout_;
  int32_t pages_;
  Buffer memory_;
};

}  // namespace tercel
