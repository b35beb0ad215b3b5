#pragma once

#include "backends/gpu/hopper/barrier.h"
#include "backends/gpu/hopper/tensor_map.h"
#include "backends/gpu/layouts.h"
#include "core/attention_rules.h"

namespace tercel::gpu::hopper {

template <class Map>
TERCEL_DEVICE void prefetch_map(const Map& tensor) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&tensor.map) : "memory");
}

TERCEL_DEVICE void copy_panel(uint32_t to, const RowsMap& matrix, int row, int column, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];" ::"r"(to),
      "l"(&matrix.map), "r"(column), "r"(row), "r"(barrier.address())
      : "memory");
}

/// Starts to copy a box, of which only the first `tokens` are read, to each of `kPanels` panels of
/// `panel_rows`. The barrier receives the bytes of whole boxes.
template <int kPanels>
TERCEL_DEVICE void copy_boxes(uint32_t to, int panel_rows, const HeadsMap& heads, Place place, int head,
                              int tokens, Barrier& barrier) {
  TERCEL_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) {
    const bool is_blank = tokens == 0 || panel * kPanelWidth >= heads.head_size;
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, "
        "%5, %6}], [%7];" ::"r"(to + panel * panel_rows * kPanelBytes),
        "l"(is_blank ? &heads.blank : &heads.map), "r"(panel * kPanelWidth), "r"(head),
        "r"(heads.box_tokens - tokens), "r"(place.token + tokens), "r"(place.outer), "r"(barrier.address())
        : "memory");
  }
}

}  // namespace tercel::gpu::hopper
