// These do no work, but ONNX Runtime's own would fetch their input from the GPU.
#include <algorithm>

#include "operator.h"

namespace tercel::onnx {
namespace {

class ShapeOf final : public Operator {
 public:
  explicit ShapeOf(const Setup& setup)
      : start_(setup.integer("start", 0)), end_(setup.integer("end", kUnbounded - 1)) {}

  void run(Call& call) const override {
    const Shape shape = call.input(0, "data").shape;
    const int64_t rank = std::ssize(shape);
    const auto place = [&](int64_t axis) {
      return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
    };
    const int64_t count = std::max<int64_t>(place(end_) - place(start_), 0);
    std::copy_n(shape.begin() + place(start_), count,
                reinterpret_cast<int64_t*>(call.output(0, {count}).data));
  }

 private:
  int32_t start_;
  int32_t end_;
};

class Reshape final : public Operator {
 public:
  explicit Reshape(const Setup& setup) : keeps_zeros_(setup.integer("allowzero", 0) == 1) {}

  void run(Call& call) const override {
    const Tensor input = call.input(0, "data");
    const std::vector<int32_t> wanted = call.input(1, "shape").integers(-1, kUnbounded);
    Shape shape(wanted.begin(), wanted.end());
    double known = 1;  // which cannot overflow
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 0 && !keeps_zeros_) shape[axis] = input.size(axis);
      if (shape[axis] >= 0) known *= static_cast<double>(shape[axis]);
    }
    const auto count = static_cast<double>(input.count());
    if (const auto open = std::ranges::find(shape, -1); open != shape.end() && known > 0) {
      *open = static_cast<int64_t>(count / known);
      known *= static_cast<double>(*open);
    }
    require(known == count && std::ranges::count(shape, -1) == 0, "data has shape {}, which cannot become {}",
            input.shape, wanted);
    const Tensor output = call.output(0, shape);
    if (output.data != input.data && count > 0)
      call.device().stream().copy(output.data, input.data, input.count() * size_of(input.dtype()));
  }

 private:
  bool keeps_zeros_;
};

}  // namespace

std::vector<Definition> shape_operators() {
  return {{.domain = "",
           .name = "Shape",
           .versions = {1, 25},
           .inputs = 1,
           .outputs = 1,
           .attributes = {"start", "end"},
           .host_outputs = {0},
           .accepts = takes_activations,
           .create = create<ShapeOf>},
          {.domain = "",
           .name = "Reshape",
           .versions = {5, 25},
           .inputs = 2,
           .outputs = 1,
           .attributes = {"allowzero"},
           .host_inputs = {1},
           .is_view = true,
           .accepts = takes_activations,
           .create = create<Reshape>}};
}

}  // namespace tercel::onnx
