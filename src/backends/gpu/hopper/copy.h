#pragma once

#include "backends/gpu/hopper/barrier.h"
#include "backends/gpu/hopper/tensor_map.h"
#include "backends/gpu/layouts.h"
#include "core/attention_rules.h"

namespace tercel::gpu::hopper {

TERCEL_DEVICE void prefetch_map(const HeadsMap& heads) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&heads.map) : "memory");
}

/// Starts to copy a box, of which only the first `tokens` are read, to each of `kPanels` panels of
/// `panel_rows`. The barrier receives the bytes of whole boxes.
template <int kPanels>
TERCEL_DEVICE void copy_boxes(uint32_t to, int panel_rows, const HeadsMap& heads, Place place, int head,
                              int tokens, Barrier& barrier) {
  TERCEL_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, "
        "%5, %6}], [%7];" ::"r"(to + panel * panel_rows * kPanelBytes),
        "l"(&heads.map), "r"(panel * kPanelWidth), "r"(head), "r"(heads.box_tokens - tokens),
        "r"(place.token + tokens), "r"(place.outer), "r"(barrier.address())
        : "memory");
  }
}

}  // namespace tercel::gpu::hopper
