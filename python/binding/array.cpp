#include "array.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/check.h"

namespace tercel::python {
namespace {

std::string name_of(nb::dlpack::dtype dtype) {
  using enum nb::dlpack::dtype_code;
  switch (static_cast<nb::dlpack::dtype_code>(dtype.code)) {
    case Bool: return "bool";
    case Int: return fmt::format("int{}", dtype.bits);
    case UInt: return fmt::format("uint{}", dtype.bits);
    case Float: return fmt::format("float{}", dtype.bits);
    case Bfloat: return fmt::format("bfloat{}", dtype.bits);
    default: return "of an unknown type";
  }
}

std::string name_of_device(int type, int index) {
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return "cpu";
  if (type == nb::device::cuda::value) return fmt::format("cuda:{}", index);
  return type == nb::device::rocm::value ? fmt::format("rocm:{}", index)
                                         : fmt::format("DLPack device {}", type);
}

}  // namespace

Array::Array(nb::handle source) {
  nb::ndarray<> writable;
  is_writable = nb::try_cast(source, writable, false);
  if (is_writable) owner_ = nb::ndarray<nb::ro>(writable);
  require(is_writable || nb::try_cast(source, owner_, false), "a {} is not an array that DLPack can share",
          nb::inst_name(source).c_str());

  data = static_cast<std::byte*>(const_cast<void*>(owner_.data()));
  dtype = name_of(owner_.dtype());
  device = name_of_device(owner_.device_type(), owner_.device_id());
  for (size_t axis = 0; axis < owner_.ndim(); ++axis) {
    shape.push_back(static_cast<int64_t>(owner_.shape(axis)));
    strides.push_back(shape.back() == 1 ? 0 : owner_.stride(axis));
  }
}

Array Array::select(size_t axis, int64_t index) const {
  require(axis < shape.size() && index >= 0 && index < shape[axis], "the array has no index {} on axis {}",
          index, axis);
  Array view = *this;
  view.data += index * strides[axis] * static_cast<int64_t>(owner_.itemsize());
  view.shape.erase(view.shape.begin() + static_cast<ptrdiff_t>(axis));
  view.strides.erase(view.strides.begin() + static_cast<ptrdiff_t>(axis));
  return view;
}

Array Array::reshape(const std::vector<int64_t>& sizes) const {
  if (sizes == shape) return *this;
  const auto contiguous = [](const std::vector<int64_t>& lengths) {
    std::vector<int64_t> steps(lengths.size());
    int64_t count = 1;
    for (size_t axis = lengths.size(); axis-- > 0; count *= lengths[axis])
      steps[axis] = lengths[axis] == 1 ? 0 : count;
    return std::pair(steps, count);
  };
  const auto [steps, count] = contiguous(shape);
  require(count == 0 || strides == steps, "the array is not contiguous");
  require(contiguous(sizes).second == count, "the array's {} values do not fill its new shape", count);
  Array view = *this;
  view.shape = sizes;
  view.strides = contiguous(sizes).first;
  return view;
}

nb::object Array::capsule() const {
  const std::vector<size_t> sizes(shape.begin(), shape.end());
  return nb::cast(nb::ndarray<>(data, sizes.size(), sizes.data(), nb::find(this), strides.data(),
                                owner_.dtype(), owner_.device_type(), owner_.device_id()));
}

void bind_arrays(nb::module_& module) {
  nb::class_<Array>(module, "Array")
      .def(nb::init<nb::handle>())
      .def_ro("shape", &Array::shape)
      .def_ro("dtype", &Array::dtype)
      .def_ro("device", &Array::device)
      .def("capsule", &Array::capsule)
      .def("reshape", &Array::reshape)
      .def("select", &Array::select);
}

}  // namespace tercel::python
