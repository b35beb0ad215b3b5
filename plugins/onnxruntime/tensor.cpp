#include "tensor.h"

#include <algorithm>
#include <numeric>

namespace tercel::onnx {

std::optional<DType> real_type(ElementType type) {
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) return DType::float32;
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16) return DType::float16;
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16) return DType::bfloat16;
  return std::nullopt;
}

Shape broadcast(Shape a, Shape b) {
  if (a.size() < b.size()) a.swap(b);
  std::transform(b.rbegin(), b.rend(), a.rbegin(), a.rbegin(),
                 [](int64_t x, int64_t y) { return y == 1 ? x : y; });
  return a;
}

Tensor::Tensor(Ort::ConstValue value, const char* name) : name(name) {
  if (!value) return;
  const auto info = value.GetTensorTypeAndShapeInfo();
  data = static_cast<std::byte*>(const_cast<void*>(value.GetTensorRawData()));
  bytes = value.GetTensorSizeInBytes();
  type = info.GetElementType();
  shape = info.GetShape();
}

DType Tensor::dtype() const { return real_type(type).value(); }

int64_t Tensor::count() const {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies{});
}

int32_t Tensor::size(size_t axis) const {
  require(axis < shape.size() && shape[axis] < kUnbounded,
          "{} has shape {}, expected an axis {} of under 2^30", name, shape, axis);
  return static_cast<int32_t>(shape[axis]);
}

const Tensor& Tensor::expect(const Shape& wanted) const {
  require(static_cast<bool>(*this), "{} is missing", name);
  require(std::ranges::equal(shape, wanted, [](int64_t a, int64_t b) { return a == b || b == kAny; }),
          "{} has shape {}, expected {}, where -1 is any size", name, shape, wanted);
  return *this;
}

Matrix Tensor::rows() const {
  const int64_t columns = shape.empty() ? 1 : shape.back();
  return {data, dtype(), columns > 0 ? count() / columns : 0, columns, columns};
}

Heads Tensor::side_by_side(int64_t head_size, int64_t first_head) const {
  return {data + first_head * head_size * size_of(dtype()), dtype(), shape[1] * shape[2], shape[2],
          head_size};
}

Heads Tensor::head_by_head() const {
  return {data, dtype(), shape[1] * shape[2] * shape[3], shape[3], shape[2] * shape[3]};
}

ScoreStrides Tensor::score_strides(int64_t batch, int64_t heads, int64_t queries) const {
  require(!shape.empty() && shape.size() <= 4, "{} has shape {}, expected 1 to 4 axes", name, shape);
  Shape whole(4 - shape.size(), 1);
  whole.insert(whole.end(), shape.begin(), shape.end());
  const auto stride = [&](int axis, int64_t size) {
    require(whole[axis] == 1 || whole[axis] == size,
            "{} has shape {}, which does not broadcast to [{}, {}, {}, keys]", name, shape, batch, heads,
            queries);
    return whole[axis] == 1
               ? 0
               : std::reduce(whole.begin() + axis + 1, whole.end(), int64_t{1}, std::multiplies{});
  };
  return {stride(0, batch), stride(1, heads), stride(2, queries)};
}

std::vector<int32_t> Tensor::integers(int64_t least, int64_t most) const {
  std::vector<int32_t> values(count());
  for (size_t i = 0; i < values.size(); ++i) {
    const int64_t value = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64
                              ? reinterpret_cast<const int64_t*>(data)[i]
                              : reinterpret_cast<const int32_t*>(data)[i];
    require(value >= least && value <= most, "{}[{}] is {}, expected {} to {}", name, i, value, least, most);
    values[i] = static_cast<int32_t>(value);
  }
  return values;
}

std::vector<float> Tensor::floats() const {
  const auto as = [&]<class T>(T) {
    const auto* values = reinterpret_cast<const T*>(data);
    std::vector<float> widened(count());
    std::transform(values, values + count(), widened.begin(),
                   [](T value) { return static_cast<float>(value); });
    return widened;
  };
  return dtype() == DType::float32   ? as(float{})
         : dtype() == DType::float16 ? as(Ort::Float16_t{})
                                     : as(Ort::BFloat16_t{});
}

}  // namespace tercel::onnx
