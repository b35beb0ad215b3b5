#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

namespace tercel {

struct QuantizerOptions {
  /// 32, 64, 128, or -1 for whole columns. By default the largest of those that divides every layer's inputs,
  /// as other tools' fast kernels need, or else 128.
  std::optional<int64_t> group_size;
  bool symmetric = true;  ///< makes version 1 of the format; otherwise version 2, which can store a zero of 0
  bool quantizes_head = false;
  /// Windows of a text, for GPTQ. With none, it rounds to nearest.
  std::vector<std::vector<int32_t>> calibration;
  int threads = 0;
  std::function<void(double)> on_progress;  ///< it may throw, to stop the work
};

/// Writes the tensors of a GPTQ checkpoint, from a decoder's that is not quantized, holding one layer in
/// memory at a time. Returns the group size.
int64_t write_gptq_weights(const std::filesystem::path& source, const std::filesystem::path& file,
                           const QuantizerOptions& options);

}  // namespace tercel
