#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "tercel/backend.h"

namespace tercel::onnx {

/// A back end, with one stream that all sessions share. So memory can be used again as soon as it is given
/// back: any work that still needs it is ahead in the queue. Hold `lock` while using the stream or the
/// memory.
class Device {
 public:
  explicit Device(std::string_view name);

  [[nodiscard]] auto lock() { return std::unique_lock(mutex_); }

  Backend& backend() const { return *backend_; }
  Stream& stream() const { return *stream_; }
  bool is_host() const { return is_host_; }
  Context context(const WorkspaceLimits& limits = {});

  /// The memory holds anything.
  void* take(size_t bytes);
  void release(void* data);

  void zero(void* data, size_t bytes);

 private:
  std::recursive_mutex mutex_;  // a kernel asks ONNX Runtime for its outputs, which asks us
  std::shared_ptr<Backend> backend_;
  bool is_host_;
  std::unique_ptr<Stream> stream_;
  Buffer workspace_;
  Buffer zeros_;
  std::map<void*, Buffer> taken_;
  std::multimap<size_t, Buffer> spare_;
  size_t spare_bytes_ = 0;
};

}  // namespace tercel::onnx
