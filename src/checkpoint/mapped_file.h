#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "tercel/backend.h"

namespace tercel {

/// A file that is mapped read-only into memory.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);

  std::string_view text() const { return {mapping_->data<char>(), mapping_->size()}; }

  /// Some of its bytes. They keep the mapping alive, and leave resident memory when they are let go.
  std::shared_ptr<const std::byte> share(size_t offset, size_t bytes) const;

 private:
  std::shared_ptr<Buffer> mapping_;
};

}  // namespace tercel
