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

/// Likewise, to the same place and barrier in each of a cluster's first `blocks`.
TERCEL_DEVICE void share_panel(uint32_t to, const RowsMap& matrix, int row, int column, Barrier& barrier,
                               int blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&matrix.map), "r"(column), "r"(row), "r"(barrier.address()),
      "h"(static_cast<uint16_t>((1 << blocks) - 1))
      : "memory");
}

/// Starts to copy one chunk of one slab, which will not be read again soon.
TERCEL_DEVICE void copy_slab(uint32_t to, const SlabsMap& weight, int slab, int chunk, Barrier& barrier) {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&weight.map), "r"(chunk * weight.box_width), "r"(slab * weight.box_height), "r"(barrier.address()),
      "l"(policy)
      : "memory");
}

/// The addresses and the size are multiples of 16 bytes.
TERCEL_DEVICE void copy_bytes(void* to, const void* from, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(to)),
      "l"(from), "r"(bytes), "r"(barrier.address())
      : "memory");
}

/// Like `copy_async`, for one word.
TERCEL_DEVICE void copy_word_async(void* to, const int32_t* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

/// The barrier gets one of its arrivals once all of this thread's `copy_async` so far have landed.
TERCEL_DEVICE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address()) : "memory");
}

/// Has the L2 cache add to four aligned floats, so that this thread need not wait to read them.
TERCEL_DEVICE void add_in_memory(float* to, const float (&addends)[4]) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(addends[0]), "f"(addends[1]),
               "f"(addends[2]), "f"(addends[3])
               : "memory");
}

/// Lets the copy engine see what this thread has written to shared memory.
TERCEL_DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Starts to write a patch to its matrix, or to add it to what is there.
TERCEL_DEVICE void send_patch(const PatchMap& matrix, int row, int column, uint32_t from, bool adds) {
  if (adds) {
    asm volatile(
        "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];" ::"l"(
            &matrix.map),
        "r"(column), "r"(row), "r"(from)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&matrix.map),
        "r"(column), "r"(row), "r"(from)
        : "memory");
  }
}

TERCEL_DEVICE void commit_patches() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Blocks until the patches that this thread has committed have left shared memory.
TERCEL_DEVICE void await_patches() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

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
