#pragma once

#include <memory>
#include <vector>

#include "core/views.h"
#include "tercel/weights.h"

namespace tercel {

/// The result of `Backend::pack_stacked`. A GEMM with it runs as one GEMM for each part.
struct StackedWeight final : Weight {
  using Weight::Weight;

  std::vector<std::unique_ptr<Weight>> parts;
};

/// The part of a weight that a GEMM reads first, which is the whole weight unless it is stacked.
inline const Weight* first_part(const Weight* weight) {
  const auto* stacked = dynamic_cast<const StackedWeight*>(weight);
  return stacked ? stacked->parts[0].get() : weight;
}

/// Calls `f(part, first_output)` with each of the GEMMs that make up `op`, which is not gated if it has
/// several.
template <class F>
void for_each_part(const Linear& op, const F& f) {
  const auto* stacked = dynamic_cast<const StackedWeight*>(op.weight);
  if (!stacked) return f(op, 0);
  int64_t first = 0;
  for (const std::unique_ptr<Weight>& weight : stacked->parts) {
    Linear part = op;
    part.weight = weight.get();
    if (op.bias) part.bias += first;
    part.output = columns_of(op.output, first, weight->outputs());
    if (op.addend.data) part.addend = columns_of(op.addend, first, weight->outputs());
    f(part, first);
    first += weight->outputs();
  }
}

}  // namespace tercel
