// The input is a GGUF file's header. Zeros follow it, so that mutations need not keep any data in step.
#include "checkpoint/gguf.h"

#include "fuzzer.h"
#include "models/model_files.h"
#include "models/stored_model.h"
#include "support/files.h"
#include "text/vocabulary.h"

namespace tercel::testing {

void fuzz(std::string_view input) {
  constexpr size_t kDataBytes = 1 << 13;
  static const TemporaryFolder folder;
  const std::filesystem::path path = folder.path() / "model.gguf";
  folder.write("model.gguf", std::string(input) + std::string(kDataBytes, '\0'));

  unless_refused([&] {
    const GgufFile file(path);
    for (const auto& [name, tensor] : file.tensors())
      insist(tensor.size > 0 && tensor.offset + tensor.size <= input.size() + kDataBytes,
             "a tensor lies in its file");
    for (const char* name : {"generation_config.json", "tokenizer.json", "tokenizer_config.json"})
      unless_refused([&] { text_in_gguf(file, name, /*with_merges=*/true); });

    const ModelFiles files(path);
    unless_refused([&] { Vocabulary::load(files, ""); });
    const Settings config = files.config();
    const Checkpoint checkpoint = files.weights(config);
    const ModelSpec model = as_stored(ModelSpec::read(config), checkpoint);
    model.for_each_projection([&](const ProjectionSpec& projection) {
      for (const auto& [name, outputs] : projection.parts)
        checkpoint.matrix(name, outputs, projection.inputs);
    });
  });
}

}  // namespace tercel::testing
