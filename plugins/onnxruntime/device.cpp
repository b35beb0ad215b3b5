#include "device.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace tercel::onnx {
namespace {

constexpr size_t kMostSpareBytes = size_t{4} << 30;
constexpr size_t kZeroBytes = size_t{16} << 20;

/// One of eight sizes between two powers of two, so that a tensor that grows by a token seldom needs a new
/// block.
size_t block_size(size_t bytes) {
  const size_t step = std::max<size_t>(std::bit_floor(bytes) / 8, 256);
  return (bytes / step + 1) * step;
}

}  // namespace

Device::Device(std::string_view name)
    : backend_(open_backend(name)),
      is_host_(backend_->info().shares_host_memory),
      stream_(backend_->create_stream()) {}

Context Device::context(const WorkspaceLimits& limits) {
  if (const size_t bytes = backend_->workspace_bytes(limits); bytes > workspace_.size()) {
    stream_->synchronize();
    workspace_ = backend_->allocate(block_size(bytes));
  }
  return {stream_.get(), workspace_.bytes()};
}

void* Device::take(size_t bytes) {
  const size_t size = block_size(bytes);
  Buffer block;
  if (auto spare = spare_.extract(size)) {
    block = std::move(spare.mapped());
    spare_bytes_ -= size;
  } else {
    if (spare_bytes_ >
        std::min(kMostSpareBytes, backend_->free_memory() - std::min(size, backend_->free_memory()))) {
      stream_->synchronize();
      spare_.clear();
      spare_bytes_ = 0;
    }
    block = backend_->allocate(size);
  }
  void* data = block.data();
  taken_.emplace(data, std::move(block));
  return data;
}

void Device::release(void* data) {
  auto block = taken_.extract(data);
  if (!block) return;
  const size_t size = block.mapped().size();
  spare_bytes_ += size;
  spare_.emplace(size, std::move(block.mapped()));
}

void Device::zero(void* data, size_t bytes) {
  if (is_host_ && bytes > 0) std::memset(data, 0, bytes);
  if (is_host_) return;
  if (zeros_.size() == 0) zeros_ = backend_->allocate(kZeroBytes);
  for (size_t done = 0; done < bytes; done += kZeroBytes)
    stream_->copy(static_cast<std::byte*>(data) + done, zeros_.data(), std::min(kZeroBytes, bytes - done));
}

}  // namespace tercel::onnx
