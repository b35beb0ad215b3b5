#include <algorithm>
#include <array>

#include "operator.h"

namespace tercel::onnx {
namespace {

/// Some neighbouring axes of a broadcast, joined.
struct Axis {
  int64_t size = 1;
  std::array<int64_t, 3> strides{};  ///< of the two operands and the output
};

/// The innermost first, and two at least. Axes join where each tensor runs on through them, or repeats along
/// both.
std::vector<Axis> axes_of(const std::array<const Tensor*, 3>& tensors) {
  const Shape& shape = tensors[2]->shape;
  std::vector<Axis> axes;
  std::array<int64_t, 3> steps{1, 1, 1};
  for (size_t back = 0; back < shape.size(); ++back) {
    Axis axis{shape.rbegin()[static_cast<ptrdiff_t>(back)]};
    bool joins = !axes.empty() && axes.back().size * axis.size < kUnbounded;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const Shape& own = tensors[i]->shape;
      const int64_t size = back < own.size() ? own.rbegin()[static_cast<ptrdiff_t>(back)] : 1;
      require(own.size() <= shape.size() && (size == 1 || size == axis.size),
              "{} has shape {}, which does not broadcast to {}", tensors[i]->name, own, shape);
      axis.strides[i] = size == 1 ? 0 : steps[i];
      steps[i] *= size;
      joins = joins && axis.strides[i] == axes.back().strides[i] * axes.back().size;
    }
    if (joins) axes.back().size *= axis.size;
    if (!joins && axis.size != 1) axes.push_back(axis);
  }
  axes.resize(std::max<size_t>(axes.size(), 2));
  return axes;
}

}  // namespace

Call::~Call() {
  for (void* data : scratch_) device_.release(data);
}

Tensor Call::input(size_t index, const char* name) const {
  return {index < context_.GetInputCount() ? context_.GetInput(index) : Ort::ConstValue(nullptr), name};
}

Tensor Call::output(size_t index, const Shape& shape) const {
  if (index >= context_.GetOutputCount()) return {};
  Tensor tensor(Ort::ConstValue(context_.GetOutput(index, shape)), "an output");
  if (tensor && !tensor.data && tensor.count() > 0) {
    device_.stream().synchronize();  // the allocator cannot say why it failed, and a fault shows here
    throw OutOfMemory(fmt::format("the device has no room for an output of shape {}", shape));
  }
  return tensor;
}

Tensor Call::temporary(const Shape& shape, ElementType type) {
  Tensor tensor;
  tensor.shape = shape;
  tensor.type = type;
  tensor.data = static_cast<std::byte*>(scratch(tensor.count() * size_of(tensor.dtype())));
  return tensor;
}

void Call::combine(const Tensor& left, const Tensor& right, const Tensor& output, Combine op) const {
  const std::array tensors{&left, &right, &output};
  const std::vector<Axis> axes = axes_of(tensors);
  const int64_t columns = axes[0].size;
  const int64_t rows = axes[1].size;
  for (int64_t block = 0; block * rows * columns < output.count(); ++block) {
    const auto part_of = [&](size_t i) -> Matrix {
      if (!*tensors[i]) return {};
      int64_t offset = 0;
      for (int64_t rest = block, axis = 2; axis < std::ssize(axes); rest /= axes[axis++].size)
        offset += rest % axes[axis].size * axes[axis].strides[i];
      return {tensors[i]->data + offset * size_of(tensors[i]->dtype()), tensors[i]->dtype(), rows,
              axes[0].strides[i] == 0 ? 1 : columns, i == 2 ? columns : axes[1].strides[i]};
    };
    op.left = part_of(0);
    op.right = part_of(1);
    op.output = part_of(2);
    device_.backend().combine(device_.context(), op);
  }
}

}  // namespace tercel::onnx
