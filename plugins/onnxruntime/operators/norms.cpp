#include "operators/norm_weights.h"

namespace tercel::onnx {
namespace {

/// If it `kSkips`, it first adds a second input and a bias, and may give that sum too.
template <Norm::Kind kKind, bool kSkips>
class Normalization final : public Operator {
  static constexpr size_t kGamma = kSkips ? 2 : 1;
  static constexpr size_t kBias = kGamma + (kKind == Norm::Kind::layer ? 2 : 1);
  static constexpr size_t kSum = 3;  // after the statistics, which we do not give

 public:
  static bool accepts(const Node& node) {
    const int64_t axis = node.integer("axis", -1);
    return node.computes_in_one_type({0, kSkips ? 1 : 0, kGamma}) && node.shape(kGamma).size() == 1 &&
           node.shape(kGamma)[0] > 1 && !node.has_output(1) && !node.has_output(2) &&
           (axis == -1 || axis + 1 == std::ssize(node.shape(0)));
  }

  explicit Normalization(const Setup& setup)
      : weights_(setup, kKind, kGamma, kSkips ? 1e-12F : 1e-5F),
        bias_(setup.vector(kBias, "bias", weights_.width())) {}

  void run(Call& call) const override {
    const Tensor input = call.input(0, "input");
    require(input.rows().columns == weights_.width(), "input has shape {}, expected {} columns", input.shape,
            weights_.width());
    const Tensor output = call.output(0, input.shape);
    Matrix rows = input.rows();
    if constexpr (kSkips) {
      const Tensor sum = call.output(kSum, input.shape);
      const Tensor skip = call.input(1, "skip");
      require(skip.rows().columns == rows.columns &&
                  (skip.count() > 0 ? input.count() % skip.count() : input.count()) == 0,
              "skip has shape {}, and input {}", skip.shape, input.shape);
      rows = (sum ? sum : output).rows();
      const int64_t period = skip.rows().rows;  // it may be one sequence, for all
      for (int64_t first = 0; first < rows.rows; first += period) {
        const auto part = [&](const Matrix& m) {
          return Matrix{static_cast<std::byte*>(m.data) + first * m.stride * size_of(m.dtype), m.dtype,
                        period, m.columns, m.stride};
        };
        call.device().backend().combine(call.device().context(), {.left = part(input.rows()),
                                                                  .right = skip.rows(),
                                                                  .bias = bias_.template data<float>(),
                                                                  .output = part(rows)});
      }
    }
    call.device().backend().normalize(call.device().context({rows.rows, rows.columns}),
                                      {rows, nullptr, weights_.norm(), output.rows()});
  }

  static Definition define(const char* domain, const char* name, std::pair<int, int> versions) {
    Definition definition{.domain = domain,
                          .name = name,
                          .versions = versions,
                          .inputs = kSkips ? kBias + 1 : kBias,
                          .outputs = kSum + 1,
                          .attributes = {"epsilon", "axis", "stash_type"},
                          .accepts = accepts,
                          .create = create<Normalization>};
    for (size_t input = kGamma; input < definition.inputs; ++input) definition.packed_inputs.push_back(input);
    return definition;
  }

 private:
  NormWeights weights_;
  Buffer bias_;
};

}  // namespace

std::vector<Definition> norms() {
  using enum Norm::Kind;
  return {Normalization<layer, false>::define("", "LayerNormalization", {1, 17}),
          Normalization<rms, false>::define("", "SimplifiedLayerNormalization", {1, 1}),
          Normalization<rms, false>::define("", "RMSNormalization", {23, 23}),
          Normalization<layer, true>::define(kMicrosoft, "SkipLayerNormalization", {1, 1}),
          Normalization<rms, true>::define(kMicrosoft, "SkipSimplifiedLayerNormalization", {1, 1})};
}

}  // namespace tercel::onnx
