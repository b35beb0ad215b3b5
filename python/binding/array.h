#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <string>
#include <vector>

#include "binding.h"
#include "tercel/dtype.h"

namespace tercel::python {

/// A view of any DLPack array, which it keeps alive.
struct Array {
  /// Takes an array or its capsule.
  explicit Array(nb::handle source);

  /// One index of an axis, without that axis.
  Array select(size_t axis, int64_t index) const;

  /// The same values, which must be contiguous unless the shape is their own.
  Array reshape(const std::vector<int64_t>& sizes) const;

  /// A new DLPack capsule, which keeps this alive.
  nb::object capsule() const;

  std::byte* data = nullptr;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  ///< 0 along an axis of size 1
  std::string dtype;             ///< NumPy's name for it
  std::string device;            ///< such as "cpu" or "cuda:0"
  bool is_writable = false;

 private:
  nb::ndarray<nb::ro> owner_;
};

}  // namespace tercel::python
