#include "backends/cpu/panels.h"

#include <sys/mman.h>

#include <algorithm>

#include "core/arithmetic.h"
#include "core/float16.h"
#include "core/host.h"

namespace tercel::cpu {
namespace {

/// Weights are read whole at every step, so huge pages save them most of their TLB misses.
Buffer allocate_panels(int64_t outputs, int64_t bytes_per_output) {
  Buffer buffer = allocate_host(round_up(outputs, kPanelWidth) * bytes_per_output);
  madvise(buffer.data(), buffer.size(), MADV_HUGEPAGE);
  return buffer;
}

/// Calls `fill(panel, first output, outputs in the panel)` for each panel.
template <class Fill>
void for_each_panel(ThreadPool& pool, int64_t outputs, const Fill& fill) {
  pool.for_each(ceil_div(outputs, kPanelWidth), [&](int64_t panel) {
    fill(panel, panel * kPanelWidth, std::min(kPanelWidth, outputs - panel * kPanelWidth));
  });
}

/// Of a weight within its dense panel.
template <class T>
int64_t place_of(int64_t input, int64_t output) {
  constexpr int64_t kTogether = std::is_same_v<T, BFloat16> ? 2 : 1;
  return (input / kTogether * kPanelWidth + output) * kTogether + input % kTogether;
}

uint32_t reorder_codes(uint32_t word) {
  uint32_t reordered = 0;
  for (int input = 0; input < kInputStep; ++input)
    reordered |= (word >> 4 * input & 15) << QuantizedPanels::shift_of(input);
  return reordered;
}

}  // namespace

DensePanels::DensePanels(const DenseMatrix& matrix, ThreadPool& pool)
    : Weight(matrix.outputs, matrix.inputs),
      dtype(matrix.dtype),
      depth(round_up(matrix.inputs, dtype == DType::bfloat16 ? 2 * kInputStep : kInputStep)),
      values(allocate_panels(matrix.outputs, depth * size_of(dtype))) {
  with_type(dtype, [&]<class T>(T) {
    for_each_panel(pool, matrix.outputs, [&](int64_t panel, int64_t first, int64_t width) {
      const T* from = reinterpret_cast<const T*>(matrix.values.get()) + first * matrix.inputs;
      T* to = at<T>(panel, 0);
      for (int64_t k = 0; k < matrix.inputs; ++k) {
        for (int64_t n = 0; n < width; ++n) to[place_of<T>(k, n)] = from[n * matrix.inputs + k];
      }
    });
  });
}

void DensePanels::add_row(int64_t output, float* sum) const {
  with_type(dtype, [&]<class T>(T) {
    const T* panel = at<T>(output / kPanelWidth, 0);
    for (int64_t k = 0; k < inputs(); ++k)
      sum[k] += static_cast<float>(panel[place_of<T>(k, output % kPanelWidth)]);
  });
}

QuantizedPanels::QuantizedPanels(const QuantizedMatrix& matrix, ThreadPool& pool)
    : Weight(matrix.outputs, matrix.inputs),
      code_type(matrix.code_type),
      depth(round_up(matrix.inputs, kInputStep)),
      group_size(round_up(matrix.group_size, kInputStep)),
      groups_per_panel(matrix.groups()),
      order(matrix.order),
      codes(allocate_panels(matrix.outputs, depth * code_bits(code_type) / 8)),
      groups(allocate_panels(matrix.outputs, groups_per_panel * int64_t{sizeof(Group) / kPanelWidth})) {
  for_each_panel(pool, matrix.outputs, [&](int64_t panel, int64_t first, int64_t width) {
    for (int64_t word = 0; word < matrix.words(); ++word) {
      const uint32_t* from = matrix.codes.get() + word * matrix.outputs + first;
      if (code_bits(code_type) == 4) {
        std::transform(from, from + width,
                       codes.data<uint32_t>() + (panel * matrix.words() + word) * kPanelWidth, reorder_codes);
        continue;
      }
      uint8_t* to = codes.data<uint8_t>() + (panel * depth + 4 * word) * kPanelWidth;
      for (int shift = 0; shift < 32; shift += 8, to += kPanelWidth)
        std::transform(from, from + width, to,
                       [&](uint32_t four) { return static_cast<uint8_t>(four >> shift); });
    }
    for (int64_t g = 0; g < groups_per_panel; ++g) {
      Group& group = groups.data<Group>()[panel * groups_per_panel + g];
      std::copy_n(&matrix.scales[g * matrix.outputs + first], width, group.scales);
      if (is_integer(code_type)) std::copy_n(&matrix.zeros[g * matrix.outputs + first], width, group.zeros);
    }
  });
}

}  // namespace tercel::cpu
