// The epilogue of an MLP's first GEMM, which has most of a layer's sums. It gates them in registers, so that
// only 16-bit results pass through shared memory, and TMA stores those while the next tile's main loop runs.
#pragma once

#include "backends/gpu/hopper/outbox.h"
#include "backends/gpu/hopper/warpgroup.h"
#include "backends/gpu/kernels/epilogue.h"

namespace tercel::gpu::hopper {

/// Gates one warp's 16 outputs of 16 rows, and writes its quarter of their patch. A gate is an even output
/// and its partner the next, so they lie in lanes that are four apart.
template <class T>
TERCEL_DEVICE void gate_tile(const ProductParams& params, Activation activation, const Sums& sums,
                             uint32_t patch) {
  const int lane = lane_index();
  const bool has_partners = lane / 4 % 2 == 1;
  uint32_t pairs[2];
  TERCEL_UNROLL
  for (int half = 0; half < 2; ++half) {
    // Lanes that hold gates take the first eight outputs, and the others the last eight.
    Epilogue::Values both;
    TERCEL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float first = sums.values[4 * half + row];
      const float last = sums.values[4 * half + row + 2];
      const auto theirs = bits_as<float>(shuffle_xor(bits_as<uint32_t>(has_partners ? first : last), 4));
      both.at[2 * row] = has_partners ? theirs : first;
      both.at[2 * row + 1] = has_partners ? last : theirs;
    }
    const Vector<2> results = Epilogue::gate(Epilogue::in_full(params, both), activation, {});
    const int source = lane / 4 % 4 * 2 + lane / 16;  // the four lanes that made this lane's result
    pairs[half] = shuffle(make_pair<T>(results.at[0], results.at[1]), source * 4 + lane % 4);
  }
  const uint32_t to = patch + place_in_patch<T>(lane % kTile, warp_index() % kGroupWarps * kVector);
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(to), "r"(pairs[0]),
               "r"(pairs[1]));
}

}  // namespace tercel::gpu::hopper
