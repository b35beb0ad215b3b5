// The CPU's weight layout. A panel holds 64 outputs, side by side for each input, so that a vector's lanes
// are different outputs: a product broadcasts one activation, and never sums across lanes.
#pragma once

#include <memory>

#include "backends/cpu/thread_pool.h"
#include "tercel/backend.h"

namespace tercel::cpu {

constexpr int64_t kPanelWidth = 64;

/// Inputs are padded with zeros to a multiple of this, which is one word of int4 codes.
constexpr int64_t kInputStep = Int4Matrix::kCodesPerWord;

/// Dense weights stay in the type that they were stored in.
struct DensePanels final : Weight {
  DensePanels(const DenseMatrix& matrix, ThreadPool& pool);

  /// Adds one output's weights to `sum`.
  void add_row(int64_t output, float* sum) const;

  DType dtype;
  int64_t depth;  ///< the padded inputs
  Buffer values;  ///< [panels, depth, kPanelWidth]
};

struct Int4Panels final : Weight {
  /// weight = code * scale + offset
  struct Group {
    float scales[kPanelWidth];
    float offsets[kPanelWidth];
  };

  Int4Panels(const Int4Matrix& matrix, ThreadPool& pool);

  int64_t depth;
  int64_t group_size;
  int64_t groups_per_panel;
  std::vector<int32_t> order;  ///< as `Int4Matrix::order`
  Buffer codes;                ///< [panels, depth / 8, kPanelWidth] words
  Buffer groups;               ///< [panels, groups_per_panel]
};

}  // namespace tercel::cpu
