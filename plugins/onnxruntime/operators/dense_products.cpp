// MatMul and Gemm, by a constant matrix.
#include "operators/projection.h"

namespace tercel::onnx {
namespace {

class DenseProduct final : public Operator {
 public:
  static bool accepts(const Node& node) {
    const Shape weight = node.shape(1);
    if (weight.size() != 2 || weight[0] * weight[1] == 0 || !node.computes_in_one_type({0, 1, 2}))
      return false;
    const int64_t outputs = weight[node.integer("transB", 0) == 1 ? 0 : 1];
    return node.number("alpha", 1) == 1 && node.integer("transA", 0) == 0 &&
           (!node.has_input(2) || (node.number("beta", 1) == 1 &&
                                   (node.shape(2) == Shape{outputs} || node.shape(2) == Shape{1, outputs})));
  }

  explicit DenseProduct(const Setup& setup)
      : projection_{setup.matrix(1, "B", setup.integer("transB", 0) == 0)} {
    projection_.bias = setup.vector(2, "C", projection_.weight->outputs());
  }

  void run(Call& call) const override {
    const Tensor input = call.input(0, "A");
    projection_.apply(call, input, call.output(0, projection_.shape_for(input)));
  }

 private:
  Projection projection_;
};

}  // namespace

std::vector<Definition> dense_products() {
  return {{.domain = "",
           .name = "MatMul",
           .versions = {1, 13},
           .inputs = 2,
           .outputs = 1,
           .packed_inputs = {1},
           .accepts = DenseProduct::accepts,
           .create = create<DenseProduct>},
          {.domain = "",
           .name = "Gemm",
           .versions = {7, 13},
           .inputs = 3,
           .outputs = 1,
           .attributes = {"alpha", "beta", "transA", "transB"},
           .packed_inputs = {1, 2},
           .accepts = DenseProduct::accepts,
           .create = create<DenseProduct>}};
}

}  // namespace tercel::onnx
