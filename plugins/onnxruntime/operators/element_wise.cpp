#include "operator.h"

namespace tercel::onnx {
namespace {

/// Of one input, or of two that are added or multiplied first.
template <Activation kActivation, bool kMultiplies = false>
class ElementWise final : public Operator {
 public:
  static bool accepts(const Node& node) {
    constexpr float kQuickGelusAlpha = 1.702F;
    if (const int64_t to = node.integer("to", 0); to != 0)
      return real_type(node.type(0)) && real_type(static_cast<ElementType>(to));  // a Cast
    return node.computes_in_one_type({0, 1}) &&
           (kActivation != Activation::silu || node.number("alpha", kQuickGelusAlpha) == 1);
  }

  explicit ElementWise(const Setup& setup)
      : activation_(setup.text("approximate", "") == "tanh" ? Activation::gelu_tanh : kActivation) {}

  void run(Call& call) const override {
    const Tensor left = call.input(0, "the first input");
    const Tensor right = call.input(1, "the second input");
    call.combine(left, right, call.output(0, broadcast(left.shape, right.shape)),
                 {.multiplies = kMultiplies, .activation = activation_});
  }

 private:
  Activation activation_;
};

template <Activation kActivation, bool kMultiplies = false>
Definition define(const char* domain, const char* name, std::pair<int, int> versions,
                  std::initializer_list<std::string_view> attributes = {}) {
  using Kind = ElementWise<kActivation, kMultiplies>;
  return {.domain = domain,
          .name = name,
          .versions = versions,
          .inputs = 2,
          .outputs = 1,
          .attributes = attributes,
          .accepts = Kind::accepts,
          .create = create<Kind>};
}

}  // namespace

std::vector<Definition> element_wise_operators() {
  using enum Activation;
  return {define<none>("", "Add", {7, 14}),
          define<none, true>("", "Mul", {7, 14}),
          define<none>("", "Cast", {6, 25}, {"to", "saturate", "round_mode"}),
          define<relu>("", "Relu", {6, 14}),
          define<sigmoid>("", "Sigmoid", {6, 13}),
          define<tanh>("", "Tanh", {6, 13}),
          define<gelu>("", "Gelu", {20, 20}, {"approximate"}),
          define<gelu>(kMicrosoft, "Gelu", {1, 1}),
          define<gelu>(kMicrosoft, "BiasGelu", {1, 1}),
          define<gelu_tanh>(kMicrosoft, "FastGelu", {1, 1}),
          define<silu>(kMicrosoft, "QuickGelu", {1, 1}, {"alpha"})};
}

}  // namespace tercel::onnx
