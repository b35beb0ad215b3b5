// One suite of tests serves every back end, type and kernel.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "core/model_ops.h"
#include "support/numbers.h"
#include "tercel/backend.h"

namespace tercel::testing {

/// The back ends that are built and that work here, but for the reference.
std::vector<std::string> device_names();

struct Target {
  std::string device;
  DType dtype;
  std::string kernel;  ///< empty for the usual choice
};

/// Each device and type, with the usual choice of kernel and with each of `op`'s kernels forced. The one that
/// takes only dense weights must be named in full.
std::vector<Target> targets(std::string_view op = "no op");
std::string as_identifier(std::string name);
std::string name_of_target(const ::testing::TestParamInfo<Target>& info);

/// A back end with a stream and a workspace. What it puts on the device lasts as long as it does, between
/// guard bytes that `fetch` checks.
class Device {
 public:
  explicit Device(const Target& target, const BackendOptions& options = {});

  Backend* operator->() const { return backend_.get(); }
  Context context() const { return {stream_.get(), workspace_.bytes(), target_.kernel}; }
  DType dtype() const { return target_.dtype; }

  template <class T>
  T* put(const std::vector<T>& values) {
    return static_cast<T*>(put_bytes(values.data(), values.size() * sizeof(T)));
  }
  void* put(const Floats& values, DType dtype);
  Matrix matrix(const Floats& values, int64_t columns, DType dtype);
  /// All NaN, so that a value which an op forgets fails the test.
  Matrix blank(int64_t rows, int64_t columns, DType dtype);
  Status* new_status() { return put(std::vector{Status::ok}); }
  const Weight* pack(const HostMatrix& matrix);
  /// A plain linear op, in the target's type.
  Floats product(const HostMatrix& matrix, const Floats& input);

  /// These take what `put` returned.
  template <class T>
  std::vector<T> fetch(const T* data) {
    const std::vector<std::byte> bytes = fetch_bytes(data);
    const auto* values = reinterpret_cast<const T*>(bytes.data());
    return {values, values + bytes.size() / sizeof(T)};
  }
  Floats fetch(const void* data, DType dtype);
  Floats fetch(const Matrix& matrix) { return fetch(matrix.data, matrix.dtype); }

 private:
  void* put_bytes(const void* data, size_t size);
  std::vector<std::byte> fetch_bytes(const void* data);

  Target target_;
  std::shared_ptr<Backend> backend_;
  std::unique_ptr<Stream> stream_;
  Buffer workspace_;
  std::vector<Buffer> buffers_;
  std::vector<std::unique_ptr<Weight>> weights_;
};

/// A matrix whose values are rounded to `dtype`.
DenseMatrix dense_matrix(const Floats& values, int64_t inputs, DType dtype);

class OpTest : public ::testing::TestWithParam<Target> {
 protected:
  /// Whether `compute(device)` gives the reference's values.
  template <class Compute>
  ::testing::AssertionResult matches_reference(const Compute& compute) {
    Device reference({"reference", dtype});
    return are_close(compute(device), compute(reference), tolerance_of(dtype));
  }

  const DType dtype = GetParam().dtype;
  Device device{GetParam()};
};

/// Matches a function that throws an `E` whose message holds `text`.
template <class E = InvalidArgument>
auto refuses(const std::string& text) {
  return ::testing::ThrowsMessage<E>(::testing::HasSubstr(text));
}

}  // namespace tercel::testing
