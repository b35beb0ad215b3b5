#include "support/device.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/float16.h"
#include "core/host.h"

namespace tercel::testing {
namespace {

constexpr size_t kGuardBytes = 256;
constexpr std::byte kGuard{0xff};  // NaN in every type, so that reading a guard shows too

}  // namespace

std::vector<std::string> device_names() {
  std::vector<std::string> names;
  for (const char* name :
       {"cpu", "emulated-nvidia", "emulated-cdna", "emulated-rdna3", "emulated-rdna4", "cuda", "rocm"}) {
    try {
      open_backend(name);
      names.emplace_back(name);
    } catch (const DeviceError&) {
      continue;
    }
  }
  return names;
}

std::vector<Target> targets(std::string_view op) {
  std::vector<Target> all;
  for (const std::string& name : device_names()) {
    const auto backend = open_backend(name);
    for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
      if (dtype == DType::float32 && !backend->info().has_float32) continue;
      all.push_back({name, dtype});
      for (const std::string& kernel : backend->kernels()) {
        if (kernel == op || (kernel.starts_with(op) && kernel != "linear/dense-tiles"))
          all.push_back({name, dtype, kernel});
      }
    }
  }
  return all;
}

std::string as_identifier(std::string name) {
  std::ranges::replace_if(
      name, [](char c) { return std::isalnum(c) == 0; }, '_');
  return name;
}

std::string name_of_target(const ::testing::TestParamInfo<Target>& info) {
  const auto& [device, dtype, kernel] = info.param;
  return as_identifier(device + " " + std::string(name_of(dtype)) +
                       kernel.substr(std::min(kernel.find('/'), kernel.size())));
}

Device::Device(const Target& target, const BackendOptions& options)
    : target_(target),
      backend_(open_backend(target.device, options)),
      stream_(backend_->create_stream()),
      workspace_(backend_->allocate(backend_->workspace_bytes({.rows = 1200,
                                                               .inputs = 8192,
                                                               .sampled_rows = 64,
                                                               .vocabulary = 8192,
                                                               .adapter_tiles = 8,
                                                               .adapter_rank = 80}))) {}

void* Device::put_bytes(const void* data, size_t size) {
  std::vector<std::byte> guarded(size + 2 * kGuardBytes, kGuard);
  std::copy_n(static_cast<const std::byte*>(data), size, guarded.begin() + kGuardBytes);
  const Buffer& buffer = buffers_.emplace_back(backend_->allocate(guarded.size()));
  stream_->copy(buffer.data(), guarded.data(), guarded.size());
  stream_->synchronize();
  return buffer.data() + kGuardBytes;
}

std::vector<std::byte> Device::fetch_bytes(const void* data) {
  const auto buffer =
      std::ranges::find_if(buffers_, [&](const Buffer& b) { return b.data() + kGuardBytes == data; });
  std::vector<std::byte> guarded(buffer->size());
  stream_->copy(guarded.data(), buffer->data(), guarded.size());
  stream_->synchronize();
  EXPECT_THAT(std::span(guarded).first(kGuardBytes), ::testing::Each(kGuard)) << "written before the start";
  EXPECT_THAT(std::span(guarded).last(kGuardBytes), ::testing::Each(kGuard)) << "written past the end";
  return {guarded.begin() + kGuardBytes, guarded.end() - kGuardBytes};
}

void* Device::put(const Floats& values, DType dtype) {
  std::vector<std::byte> bytes(values.size() * size_of(dtype));
  narrow(values.data(), bytes.data(), dtype, 0, std::ssize(values));
  return put(bytes);
}

Floats Device::fetch(const void* data, DType dtype) {
  const std::vector<std::byte> bytes = fetch_bytes(data);
  Floats values(bytes.size() / size_of(dtype));
  widen(bytes.data(), dtype, 0, std::ssize(values), values.data());
  return values;
}

Matrix Device::matrix(const Floats& values, int64_t columns, DType dtype) {
  return {put(values, dtype), dtype, std::ssize(values) / columns, columns, columns};
}

Matrix Device::blank(int64_t rows, int64_t columns, DType dtype) {
  return matrix(Floats(rows * columns, NAN), columns, dtype);
}

const Weight* Device::pack(const HostMatrix& matrix) {
  return weights_.emplace_back(backend_->pack(matrix, dtype())).get();
}

Floats Device::product(const HostMatrix& matrix, const Floats& input) {
  const Weight* weight = pack(matrix);
  const Matrix x = this->matrix(input, weight->inputs(), dtype());
  const Matrix y = blank(x.rows, weight->outputs(), dtype());
  backend_->linear(context(), {.input = x, .weight = weight, .output = y});
  return fetch(y);
}

DenseMatrix dense_matrix(const Floats& values, int64_t inputs, DType dtype) {
  const auto bytes = allocate_shared<std::byte>(values.size() * size_of(dtype));
  narrow(values.data(), bytes.get(), dtype, 0, std::ssize(values));
  return {std::ssize(values) / inputs, inputs, dtype, bytes};
}

}  // namespace tercel::testing
