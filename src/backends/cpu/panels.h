// The CPU's weight layout. A panel holds 64 outputs, side by side for each input, so that a vector's lanes
// are different outputs: a product broadcasts one activation, and never sums across lanes.
#pragma once

#include <memory>

#include "backends/cpu/thread_pool.h"
#include "tercel/backend.h"

namespace tercel::cpu {

constexpr int64_t kPanelWidth = 64;

/// Inputs are padded with zeros to a multiple of this, which is one word of int4 codes.
constexpr int64_t kInputStep = QuantizedMatrix::kCodesPerWord;

/// A product takes this many inputs at a time, whose weights stay in the first-level cache even as float32.
constexpr int64_t kSliceDepth = 64;

/// Dense weights stay in the type that they were stored in. In bfloat16, an output's weights for two
/// neighbouring inputs share a word: one instruction widens either, or multiplies both.
struct DensePanels final : Weight {
  DensePanels(const DenseMatrix& matrix, ThreadPool& pool);

  /// Adds one output's weights to `sum`.
  void add_row(int64_t output, float* sum) const;

  /// The panel's weights from an even input on.
  template <class T>
  T* at(int64_t panel, int64_t input) const {
    return values.data<T>() + (panel * depth + input) * kPanelWidth;
  }

  DType dtype;
  int64_t depth;  ///< the padded inputs
  Buffer values;  ///< [panels, depth, kPanelWidth], or [panels, depth / 2, kPanelWidth, 2]
};

struct QuantizedPanels final : Weight {
  static constexpr int32_t kMiddle = 8;  ///< of int4 codes

  /// weight = (code - zero) * scale
  struct Group {
    float scales[kPanelWidth];
    uint8_t zeros[kPanelWidth];
  };

  QuantizedPanels(const QuantizedMatrix& matrix, ThreadPool& pool);

  /// Where a word keeps the 4-bit code of one of its eight inputs. One mask then gives four neighbours, as
  /// bytes.
  static constexpr int shift_of(int input) { return input % 4 * 8 + input / 4 * 4; }

  const uint32_t* codes_at(int64_t panel, int64_t input) const {
    return codes.data<uint32_t>() + (panel * depth + input) / kInputStep * kPanelWidth;
  }
  const uint8_t* bytes_at(int64_t panel, int64_t input) const {
    return codes.data<uint8_t>() + (panel * depth + input) * kPanelWidth;
  }
  const Group& group_at(int64_t panel, int64_t input) const {
    return groups.data<Group>()[panel * groups_per_panel + input / group_size];
  }

  CodeType code_type;
  int64_t depth;
  int64_t group_size;
  int64_t groups_per_panel;
  std::vector<int32_t> order;  ///< as `QuantizedMatrix::order`
  Buffer codes;   ///< [panels, depth / 8, kPanelWidth] words, or [panels, depth, kPanelWidth] bytes
  Buffer groups;  ///< [panels, groups_per_panel]
};

}  // namespace tercel::cpu
