// ONNX Runtime's API, which arrives as a table when the library is loaded. Nothing links against it.
#pragma once

#define ORT_API_MANUAL_INIT
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <onnxruntime_cxx_api.h>

#include "tercel/error.h"

namespace tercel::onnx {

constexpr uint32_t kApiVersion = 24;

template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) throw InvalidArgument(fmt::format(message, std::forward<Args>(args)...));
}

/// No exception may cross the C API.
template <class Work>
OrtStatus* guarded(const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const InvalidArgument& error) {
    return Ort::GetApi().CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return Ort::GetApi().CreateStatus(ORT_EP_FAIL, error.what());
  }
}

}  // namespace tercel::onnx
