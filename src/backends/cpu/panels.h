// The CPU's weight layout. A panel holds 64 outputs, side by side for each input, so that a vector's lanes
// are different outputs: a product broadcasts one activation, and never sums across lanes.
#pragma once

#include <bit>
#include <memory>

#include "backends/cpu/thread_pool.h"
#include "core/blocks.h"
#include "tercel/backend.h"

namespace tercel::cpu {

constexpr int64_t kPanelWidth = 64;

/// A product in float32 takes its inputs in steps of this many, and dense weights are padded with zeros for
/// it.
constexpr int64_t kInputStep = 8;

/// Codes are stored in *runs* of this many inputs.
constexpr int64_t kRunDepth = 32;

/// A product takes this many inputs at a time, whose weights stay in the first-level cache even as float32.
constexpr int64_t kSliceDepth = 64;

/// A weight that can serve as an embedding table.
struct Table {
  virtual ~Table() = default;

  /// Adds one output's weights to `sum`.
  virtual void add_row(int64_t output, float* sum) const = 0;
};

/// Dense weights stay in the type that they were stored in. In bfloat16, an output's weights for two
/// neighbouring inputs share a word: one instruction widens either, or multiplies both.
struct DensePanels final : Weight, Table {
  DensePanels(const DenseMatrix& matrix, ThreadPool& pool);

  void add_row(int64_t output, float* sum) const override;

  /// The panel's weights from an even input on.
  template <class T>
  T* at(int64_t panel, int64_t input) const {
    return values.data<T>() + (panel * depth + input) * kPanelWidth;
  }

  DType dtype;
  int64_t depth;  ///< the padded inputs
  Buffer values;  ///< [panels, depth, kPanelWidth], or [panels, depth / 2, kPanelWidth, 2]
};

/// Where a few small integers lie in a list of bytes. Each is cut into parts, none of which straddles two
/// bytes. Mostly the low parts come first, and the high parts after them. But of each four integers of 6
/// bits, three have a byte each, and the last has the tops of those bytes: that takes a third fewer
/// instructions to undo, and reads the list in order.
struct BitPlanes {
  struct Part {
    int byte = 0;
    int shift = 0;
    int mask = 0;  ///< 0 if this integer has no such part
    int to = 0;    ///< its lowest bit in the integer
  };

  constexpr int bytes() const { return count * bits / 8; }
  /// That an integer has at most.
  constexpr int parts() const { return bits == 6 ? 3 : std::popcount(static_cast<unsigned>(bits)); }

  constexpr Part part(int index, int which) const {
    if (bits == 6) {
      const int first = (index >> 2) * 3;
      if ((index & 3) == 3) return {first + which, 6, 3, 2 * which};
      return which == 0 ? Part{first + (index & 3), 0, 63} : Part{};
    }
    const auto low_bits = static_cast<int>(std::bit_floor(static_cast<unsigned>(bits)));
    const int width = which == 0 ? low_bits : bits - low_bits;
    const int bit = which * count * low_bits + index * width;
    return {bit >> 3, bit & 7, (1 << width) - 1, which * low_bits};
  }

  int bits;
  int count;
};

/// The codes of quantized weights, at their own width. A *quad* is four neighbouring inputs, which a dot
/// product takes as the bytes of a word. For each run, an output has `bits` words: the `BitPlanes` of its
/// eight quads, with a word in place of each byte. One shift and one mask thus give a part of four codes.
struct CodePanels : Weight {
  static constexpr int kQuadsInRun = kRunDepth / 4;

  CodePanels(int64_t outputs, int64_t inputs, int bits, CodeTable table);

  /// From the start of a run on.
  uint32_t* codes_at(int64_t panel, int64_t input) const {
    return codes.data<uint32_t>() + (panel * depth + input) * bits / kRunDepth * kPanelWidth;
  }

  int bits;
  CodeTable table;
  int64_t depth;  ///< the padded inputs
  Buffer codes;   ///< [panels, runs, bits, kPanelWidth] words
};

/// From a `QuantizedMatrix`. FP8 has no use for quads, so its codes are [panels, depth, kPanelWidth] bytes.
struct QuantizedPanels final : CodePanels {
  /// weight = (code - zero) * scale
  struct Group {
    float scales[kPanelWidth];
    uint8_t zeros[kPanelWidth];
  };

  QuantizedPanels(const QuantizedMatrix& matrix, ThreadPool& pool);

  const Group& group_at(int64_t panel, int64_t input) const {
    return groups.data<Group>()[panel * groups_per_panel + input / group_size];
  }

  CodeType code_type;
  bool is_symmetric;  ///< every zero is the middle code, or the codes have none
  int64_t group_size;
  int64_t groups_per_panel;
  std::vector<int32_t> order;  ///< as `QuantizedMatrix::order`
  Buffer groups;               ///< [panels, groups_per_panel]
};

/// What a panel keeps of a block beside its codes: a row of the 64 scales, perhaps one of the offsets, and
/// then a row for each byte of the `BitPlanes` of the multipliers.
struct BlockHeader {
  constexpr explicit BlockHeader(const BlockFormat& format)
      : multipliers{format.multiplier_bits, format.has_offset ? 2 * format.groups() : format.groups()},
        multipliers_start(kPanelWidth * (format.scale_is_exponent() ? 1
                                         : format.has_offset        ? 4
                                                                    : 2)),
        bytes(multipliers_start + kPanelWidth * multipliers.bytes()) {}

  BitPlanes multipliers;  ///< those of the scale, then those of the offset
  int64_t multipliers_start;
  int64_t bytes;
};

/// From a `BlockMatrix`, in as many bytes.
struct BlockPanels final : CodePanels, Table {
  BlockPanels(const BlockMatrix& matrix, ThreadPool& pool);

  void add_row(int64_t output, float* sum) const override;

  /// The format is this weight's, which a kernel knows as a constant.
  uint8_t* header_at(const BlockFormat& format, int64_t panel, int64_t input) const {
    return headers.data<uint8_t>() +
           static_cast<uint64_t>(panel * depth + input) / format.weights * BlockHeader(format).bytes;
  }

  BlockType type;
  Buffer headers;
};

}  // namespace tercel::cpu
