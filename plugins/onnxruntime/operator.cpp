#include "operator.h"

#include <algorithm>

namespace tercel::onnx {
namespace {

template <class T>
T attribute_of(Ort::ConstNode node, const char* name, T fallback) {
  Ort::ConstOpAttr attribute;
  if (node.GetAttributeByName(name, attribute).IsOK() && attribute)
    Ort::ThrowOnError(attribute.GetValue(fallback));
  return fallback;
}

}  // namespace

ElementType Node::type(size_t index) const {
  if (!has_input(index) || inputs_[index].TypeInfo().GetONNXType() != ONNX_TYPE_TENSOR)
    return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  return inputs_[index].TypeInfo().GetTensorTypeAndShapeInfo().GetElementType();
}

Shape Node::shape(size_t index) const {
  return has_input(index) ? inputs_[index].TypeInfo().GetTensorTypeAndShapeInfo().GetShape() : Shape{};
}

bool Node::computes_in_one_type(std::initializer_list<size_t> indices) const {
  const auto dtype = real_type(type(*indices.begin()));
  return dtype && (is_for_host_ || dtype != DType::float32) &&
         std::ranges::all_of(
             indices, [&](size_t index) { return !has_input(index) || real_type(type(index)) == dtype; });
}

int64_t Node::integer(const char* attribute, int64_t fallback) const {
  return attribute_of(node_, attribute, fallback);
}

float Node::number(const char* attribute, float fallback) const {
  return attribute_of(node_, attribute, fallback);
}

std::vector<int64_t> Node::integers(const char* attribute) const {
  Ort::ConstOpAttr found;
  std::vector<int64_t> values;
  if (node_.GetAttributeByName(attribute, found).IsOK() && found)
    Ort::ThrowOnError(found.GetValueArray(values));
  return values;
}

std::string Node::text(const char* attribute, const char* fallback) const {
  return attribute_of<std::string>(node_, attribute, fallback);
}

int32_t Setup::integer(const char* attribute, int32_t fallback) const {
  int64_t value = fallback;
  if (!Ort::Status(Ort::GetApi().KernelInfoGetAttribute_int64(info_, attribute, &value)).IsOK())
    return fallback;
  require(value > -kUnbounded && value < kUnbounded, "the attribute {} is {}", attribute, value);
  return static_cast<int32_t>(value);
}

float Setup::number(const char* attribute, float fallback) const {
  float value = 0;
  return Ort::Status(Ort::GetApi().KernelInfoGetAttribute_float(info_, attribute, &value)).IsOK() ? value
                                                                                                  : fallback;
}

std::vector<int64_t> Setup::integers(const char* attribute) const {
  size_t count = 0;
  const bool has =
      Ort::Status(Ort::GetApi().KernelInfoGetAttributeArray_int64(info_, attribute, nullptr, &count)).IsOK();
  return has ? info_.GetAttributes<int64_t>(attribute) : std::vector<int64_t>{};
}

std::string Setup::text(const char* attribute, const char* fallback) const {
  size_t size = 0;
  const bool has =
      Ort::Status(Ort::GetApi().KernelInfoGetAttribute_string(info_, attribute, nullptr, &size)).IsOK();
  return has ? info_.GetAttribute<std::string>(attribute) : fallback;
}

Tensor Setup::constant(size_t index, const char* name) const {
  int is_constant = 0;
  if (index >= info_.GetInputCount() || info_.GetInputName(index).empty())
    return {Ort::ConstValue(nullptr), name};
  return {info_.GetTensorConstantInput(index, &is_constant), name};
}

Buffer Setup::vector(size_t index, const char* name, int64_t size) const {
  const Tensor given = constant(index, name);
  if (!given) return {};
  require(given.count() == size, "{} has shape {}, expected {} values", name, given.shape, size);
  const std::vector<float> values = given.floats();
  Buffer buffer = device_.backend().allocate(size * sizeof(float));
  device_.stream().copy(buffer.data(), values.data(), buffer.size());
  device_.stream().synchronize();
  return buffer;
}

std::unique_ptr<Weight> Setup::matrix(size_t index, const char* name, bool is_transposed) const {
  const Tensor given = constant(index, name);
  if (!given) return nullptr;
  const int64_t rows = given.expect({kAny, kAny}).shape[0];
  const int64_t columns = given.shape[1];
  const auto pack = [&](int64_t outputs, int64_t inputs, const std::byte* values) {
    return device_.backend().pack(
        DenseMatrix{outputs, inputs, given.dtype(), {std::shared_ptr<void>(), values}}, given.dtype());
  };
  if (!is_transposed) return pack(rows, columns, given.data);
  const int64_t size = size_of(given.dtype());
  std::vector<std::byte> turned(given.count() * size);
  for (int64_t n = 0; n < columns; ++n) {
    for (int64_t k = 0; k < rows; ++k)
      std::copy_n(given.data + (k * columns + n) * size, size, &turned[(n * rows + k) * size]);
  }
  return pack(columns, rows, turned.data());
}

}  // namespace tercel::onnx
