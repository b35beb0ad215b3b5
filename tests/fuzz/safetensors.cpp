// The input is a file. Or, so that mutations need not keep its length in step, a header on a line, then data.
#include <numeric>

#include "checkpoint/tensors.h"
#include "fuzzer.h"
#include "json_mutator.h"
#include "support/files.h"

namespace tercel::testing {

void fuzz(std::string_view input) {
  static const TemporaryFolder folder;
  std::string file(input);
  if (const uint64_t length = input.find('\n'); input.starts_with('{') && length != std::string_view::npos)
    file.erase(length, 1).insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  folder.write("model.safetensors", file);

  unless_refused([&] {
    const Tensors tensors(folder.path());
    for (const auto& [name, tensor] : tensors.all()) {
      const std::string_view stored = std::string_view(file).substr(tensor.offset, tensor.size);
      insist(stored == std::string_view(reinterpret_cast<const char*>(tensor.bytes().get()), tensor.size),
             "a tensor is its bytes in the file");
      if (tensor.type != "F32" && tensor.type != "F16" && tensor.type != "BF16") continue;
      insist(
          tensors.floats(name, tensor.shape).size() ==
              std::accumulate(tensor.shape.begin(), tensor.shape.end(), size_t{1}, std::multiplies<size_t>{}),
          "a tensor has as many values as its shape");
    }
  });
}

}  // namespace tercel::testing
