#pragma once

#include "core/host.h"
#include "core/model_ops.h"
#include "tercel/backend.h"

namespace tercel {

/// A stream that does each thing at once.
std::unique_ptr<Stream> create_host_stream();

/// The memory and streams of a back end whose ops run on the host, and finish before they return.
class HostBackend : public Backend {
 public:
  size_t free_memory() const override { return available_host_memory(); }
  Buffer allocate(size_t bytes) override { return allocate_host(bytes); }
  Buffer allocate_staging(size_t bytes) override { return allocate_host(bytes); }
  std::unique_ptr<Stream> create_stream() override { return create_host_stream(); }
  std::unique_ptr<Stream> borrow_stream(void* handle) override;

 protected:
  using Backend::run;

  // These only move memory.
  void run(const Context& context, const RemovePadding& op) override;
  void run(const Context& context, const RestorePadding& op) override;
};

}  // namespace tercel
