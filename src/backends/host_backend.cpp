#include "backends/host_backend.h"

#include <algorithm>
#include <cstring>

#include "core/attention_rules.h"
#include "core/check.h"

namespace tercel {
namespace {

std::span<std::byte> row_of(const Matrix& matrix, int64_t row) {
  const int64_t size = size_of(matrix.dtype);
  return {static_cast<std::byte*>(matrix.data) + row * matrix.stride * size,
          static_cast<size_t>(matrix.columns * size)};
}

class HostStream final : public Stream {
  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
  Task mark() override {
    return [] {};
  }
  Task record(Task ops) override { return ops; }
};

}  // namespace

std::unique_ptr<Stream> create_host_stream() { return std::make_unique<HostStream>(); }

std::unique_ptr<Stream> HostBackend::borrow_stream(void* handle) {
  require(handle == nullptr, "the host has no streams to borrow");
  return create_stream();
}

void HostBackend::run(const Context&, const RemovePadding& op) {
  const auto width = static_cast<int32_t>(op.padded.rows / op.batch);
  int32_t longest = 0;
  op.starts[0] = 0;
  for (int32_t b = 0; b < op.batch; ++b) {
    op.starts[b + 1] = op.starts[b] + real_length(op, b);
    longest = std::max(longest, real_length(op, b));
  }
  if (op.longest) *op.longest = longest;

  int32_t real = 0;
  int32_t padding = op.starts[op.batch];
  for (int32_t row = 0; row < op.padded.rows; ++row) {
    const bool is_real = real < op.starts[row / width + 1];
    if (is_real && verify(real < op.packed.rows, op.status, Status::bad_length)) {
      std::ranges::copy(row_of(op.padded, row), row_of(op.packed, real).begin());
    }
    op.origins[is_real ? real++ : padding++] = row;
  }
}

void HostBackend::run(const Context&, const RestorePadding& op) {
  for (int64_t i = 0; i < op.padded.rows; ++i) {
    if (!verify(op.origins[i] >= 0 && op.origins[i] < op.padded.rows, op.status, Status::bad_page)) continue;
    const std::span<std::byte> row = row_of(op.padded, op.origins[i]);
    if (i < op.packed.rows) {
      std::ranges::copy(row_of(op.packed, i), row.begin());
    } else {
      std::ranges::fill(row, std::byte{});
    }
  }
}

}  // namespace tercel
