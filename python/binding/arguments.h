// Keyword arguments that are arrays, checked as they are read, so that each error names the argument.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "array.h"
#include "core/check.h"

namespace tercel::python {

/// In a shape, an axis of any size.
constexpr int64_t kAny = -1;

class Arguments {
 public:
  using Shape = std::vector<int64_t>;

  /// Every array must be on the device of the one named `first`.
  Arguments(nb::dict values, const char* first)
      : values_(std::move(values)), first_(first), device_(at(first).device) {}

  bool has(const char* name) const { return values_.contains(name); }
  bool has_array(const char* name) const { return has(name) && nb::isinstance<Array>(values_[name]); }

  template <class T>
  T scalar(const char* name, T fallback) const {
    require(!has(name) || nb::try_cast(values_[name], fallback), "{} is of the wrong type, or out of range",
            name);
    return fallback;
  }

  const Array& at(const char* name) const {
    require(has_array(name), "{} must be an array", name);
    return nb::cast<const Array&>(values_[name]);
  }

  /// An empty `dtype` takes any type of real number.
  const Array& array(const char* name, const Shape& shape, std::string_view dtype = {}) const {
    const Array& array = at(name);
    require(array.device == device_, "{} is on {}, and {} is on {}", name, array.device, first_, device_);
    const bool is_real = array.dtype == "float32" || array.dtype == "float16" || array.dtype == "bfloat16";
    require(dtype.empty() ? is_real : array.dtype == dtype, "{} is {}, expected {}", name, array.dtype,
            dtype.empty() ? "float16, bfloat16 or float32" : dtype);
    if (!std::ranges::equal(array.shape, shape, [](int64_t a, int64_t b) { return a == b || b == kAny; })) {
      std::vector<std::string> sizes;
      for (const int64_t size : shape) sizes.push_back(size == kAny ? "any" : std::to_string(size));
      fail("{} has shape {}, expected [{}]", name, array.shape, fmt::join(sizes, ", "));
    }
    require(std::ranges::max(array.shape) < kLongestAxis, "{} has an axis of 2^30 or more", name);
    require(array.strides.back() == 1 || array.shape.back() == 1 || std::ranges::min(array.shape) == 0,
            "the last axis of {} is not contiguous", name);
    return array;
  }

  /// Null if there is no such argument.
  template <class T>
  const T* vector(const char* name, int64_t size, std::string_view dtype) const {
    return has(name) ? reinterpret_cast<const T*>(array(name, {size}, dtype).data) : nullptr;
  }

 private:
  static constexpr int64_t kLongestAxis = 1 << 30;

  nb::dict values_;
  const char* first_;
  std::string device_;
};

}  // namespace tercel::python
