#include "models/checkpoint_spec.h"

namespace tercel {

CheckpointSpec CheckpointSpec::read(const std::filesystem::path& folder, const Settings& config) {
  ModelSpec model = ModelSpec::read(config);
  if (model.other_purpose(folder).empty() && !model.is_reranker(folder, config)) return {std::move(model)};
  return {EncoderSpec::of(model, folder, config)};
}

}  // namespace tercel
