#include "backends/cpu/panels.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/codes.h"
#include "core/float16.h"
#include "core/host.h"

namespace tercel::cpu {
namespace {

/// Weights are read whole at every step, so huge pages save them most of their TLB misses.
Buffer allocate_panels(int64_t outputs, int64_t bytes_per_output) {
  return allocate_huge_pages(round_up(outputs, kPanelWidth) * bytes_per_output);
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

/// Adds a value to a list of bytes or words that lie `kPanelWidth` apart. A word takes four values at once.
template <class T>
void put_field(const BitPlanes& planes, int index, uint32_t value, T* list) {
  constexpr uint32_t kEachByte = sizeof(T) == 1 ? 1 : 0x01010101;
  const int parts = planes.parts();
#pragma GCC unroll 3
  for (int which = 0; which < parts; ++which) {
    const auto [byte, shift, mask, to] = planes.part(index, which);
    list[byte * kPanelWidth] |= static_cast<T>((value >> to & mask * kEachByte) << shift);
  }
}

/// The inverse of `put_field`.
template <class T>
uint32_t get_field(const BitPlanes& planes, int index, const T* list) {
  constexpr uint32_t kEachByte = sizeof(T) == 1 ? 1 : 0x01010101;
  uint32_t value = 0;
  for (int which = 0; which < planes.parts(); ++which) {
    const auto [byte, shift, mask, to] = planes.part(index, which);
    value |= (list[byte * kPanelWidth] >> shift & mask * kEachByte) << to;
  }
  return value;
}

/// From eight nibbles in the order of their inputs, to two quads.
uint32_t interleave_nibbles(uint32_t word) {
  uint32_t reordered = 0;
  for (int input = 0; input < 8; ++input)
    reordered |= (word >> 4 * input & 15) << (input % 4 * 8 + input / 4 * 4);
  return reordered;
}

/// Packs one output's blocks. With the type known, the compiler reduces each field to a few instructions.
template <BlockType kType>
void pack_row(const std::byte* blocks, const BlockPanels& to, int64_t output) {
  constexpr BlockFormat kFormat = format_of(kType);
  constexpr BlockHeader kHeader(kFormat);
  constexpr BitPlanes kCodes{kFormat.bits, CodePanels::kQuadsInRun};
  const int64_t panel = output / kPanelWidth;
  const int64_t n = output % kPanelWidth;
  for (int64_t first = 0; first < to.inputs(); first += kFormat.weights, blocks += kFormat.bytes) {
    const Block block(kType, blocks);
    for (int run = 0; run < kFormat.weights; run += kRunDepth) {
      uint32_t* words = to.codes_at(panel, first + run) + n;
#pragma GCC unroll 8
      for (int quad = 0; quad < kCodes.count; ++quad)
        put_field(kCodes, quad, block.codes(run + 4 * quad), words);
    }
    uint8_t* header = to.header_at(kFormat, panel, first);
    auto* halves = reinterpret_cast<uint16_t*>(header);
    if constexpr (kFormat.scale_is_exponent()) {
      header[n] = static_cast<uint8_t>(block.scale());
    } else {
      halves[n] = block.scale();
    }
    if (kFormat.has_offset) halves[kPanelWidth + n] = block.offset();
    uint8_t* multipliers = header + kHeader.multipliers_start + n;
    for (int group = 0; kFormat.multiplier_bits > 0 && group < kFormat.groups(); ++group) {
      put_field(kHeader.multipliers, group, block.multiplier(group), multipliers);
      if (kFormat.has_offset)
        put_field(kHeader.multipliers, kFormat.groups() + group, block.offset_multiplier(group), multipliers);
    }
  }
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

CodePanels::CodePanels(int64_t outputs, int64_t inputs, int bits, CodeTable table)
    : Weight(outputs, inputs),
      bits(bits),
      table(table),
      depth(round_up(inputs, kRunDepth)),
      codes(allocate_panels(outputs, depth * bits / 8)) {}

QuantizedPanels::QuantizedPanels(const QuantizedMatrix& matrix, ThreadPool& pool)
    : CodePanels(matrix.outputs, matrix.inputs, code_bits(matrix.code_type),
                 matrix.code_type == CodeType::fp4 ? CodeTable::fp4 : CodeTable::none),
      code_type(matrix.code_type),
      is_symmetric(std::ranges::count(matrix.zeros, middle_of(code_type)) == std::ssize(matrix.zeros)),
      group_size(matrix.groups() == 1 ? round_up(depth, kSliceDepth) : matrix.group_size),
      groups_per_panel(ceil_div(depth, group_size)),
      order(matrix.order),
      groups(allocate_panels(matrix.outputs, groups_per_panel * int64_t{sizeof(Group) / kPanelWidth})) {
  for_each_panel(pool, matrix.outputs, [&](int64_t panel, int64_t first, int64_t width) {
    for (int64_t word = 0; word < matrix.words(); ++word) {
      const uint32_t* from = matrix.codes.get() + word * matrix.outputs + first;
      uint32_t* to = codes_at(panel, 0) + word * kPanelWidth;
      if (code_type == CodeType::fp8) {
        for (int input = 0; input < 4; ++input)
          std::transform(from, from + width, reinterpret_cast<uint8_t*>(to) + input * kPanelWidth,
                         [&](uint32_t four) { return static_cast<uint8_t>(four >> 8 * input); });
      } else if (bits == 4) {
        std::transform(from, from + width, to, interleave_nibbles);
      } else {
        std::copy_n(from, width, to);
      }
    }
    for (int64_t g = 0; g < matrix.groups(); ++g) {
      Group& group = groups.data<Group>()[panel * groups_per_panel + g];
      std::copy_n(&matrix.scales[g * matrix.outputs + first], width, group.scales);
      if (is_integer(code_type)) std::copy_n(&matrix.zeros[g * matrix.outputs + first], width, group.zeros);
    }
  });
}

BlockPanels::BlockPanels(const BlockMatrix& matrix, ThreadPool& pool)
    : CodePanels(matrix.outputs, matrix.inputs, format_of(matrix.type).bits, format_of(matrix.type).table),
      type(matrix.type),
      headers(allocate_panels(matrix.outputs, row_bytes(type, depth) - depth * bits / 8)) {
  for_each_panel(pool, matrix.outputs, [&](int64_t /*panel*/, int64_t first, int64_t width) {
    with_block_type(type, [&]<BlockType kType>() {
      for (int64_t output = first; output < first + width; ++output)
        pack_row<kType>(matrix.blocks.get() + output * row_bytes(kType, depth), *this, output);
    });
  });
}

void BlockPanels::add_row(int64_t output, float* sum) const {
  const BlockFormat format = format_of(type);
  const BlockHeader layout(format);
  const BitPlanes planes{bits, kQuadsInRun};
  const int64_t panel = output / kPanelWidth;
  const int64_t n = output % kPanelWidth;
  for (int64_t first = 0; first < inputs(); first += format.group()) {
    const uint8_t* header = header_at(format, panel, first);
    const auto* halves = reinterpret_cast<const uint16_t*>(header);
    float scale = scale_value(format, format.scale_is_exponent() ? header[n] : halves[n]);
    float offset = format.has_offset ? scale_value(format, halves[kPanelWidth + n]) : 0;
    if (format.multiplier_bits > 0) {
      const auto multiplier = [&](int64_t start) {
        const auto index = static_cast<int>(start + first % format.weights / format.group());
        return static_cast<float>(
            get_field(layout.multipliers, index, header + layout.multipliers_start + n));
      };
      scale *= multiplier(0) - static_cast<float>(format.multiplier_zero());
      if (format.has_offset) offset *= multiplier(format.groups());
    }
    const uint32_t* words = codes_at(panel, first / kRunDepth * kRunDepth) + n;
    for (int64_t k = first; k < first + format.group(); ++k) {
      const uint8_t code = get_field(planes, static_cast<int>(k % kRunDepth / 4), words) >> k % 4 * 8 & 0xff;
      const int value = table == CodeTable::none ? code : look_up(table, code);
      sum[k] += scale * static_cast<float>(value - format.zero()) + offset;
    }
  }
}

}  // namespace tercel::cpu
