#include "checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "core/check.h"

namespace tercel {

MappedFile::MappedFile(const std::filesystem::path& path) : mapping_(std::make_shared<Buffer>()) {
  std::error_code error;
  const size_t size = std::filesystem::file_size(path, error);
  require<CheckpointError>(!error, "cannot read {}: {}", path.string(), error.message());
  if (size == 0) return;

  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  void* data = file < 0 ? MAP_FAILED : mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  const int cause = errno;
  if (file >= 0) close(file);
  if (data == MAP_FAILED) {
    require<OutOfMemory>(cause != ENOMEM, "out of memory: cannot map {}", path.string());
    fail<CheckpointError>("cannot read {}: {}", path.string(), std::strerror(cause));
  }
  *mapping_ = Buffer(data, size, [](void* pages, size_t bytes) { munmap(pages, bytes); });
  require<CheckpointError>(!text().starts_with("version https://git-lfs"),
                           "{} is a Git LFS pointer, not the file itself: run `git lfs pull`", path.string());
}

std::shared_ptr<const std::byte> MappedFile::share(size_t offset, size_t bytes) const {
  const auto release = [mapping = mapping_, offset, bytes](const std::byte*) {
    const size_t into_page = offset % sysconf(_SC_PAGESIZE);
    madvise(mapping->data() + offset - into_page, bytes + into_page, MADV_DONTNEED);
  };
  return {mapping_->data() + offset, release};
}

}  // namespace tercel
