#include "checkpoint/cache_scales.h"

#include <algorithm>

#include "core/attention_checks.h"
#include "core/check.h"

namespace tercel {
namespace {

/// compressed-tensors puts it in the module, ModelOpt in its projection, and old files have one for both.
float read_cache_scale(const Tensors& tensors, const std::string& module, char part) {
  for (const std::string& name :
       {fmt::format("{}.{}_scale", module, part), fmt::format("{0}.{1}_proj.{1}_scale", module, part),
        module + ".kv_scale"}) {
    if (!tensors.has(name)) continue;
    const std::vector<float> scale = tensors.floats(name, tensors.at(name).shape);
    require<CheckpointError>(scale.size() == 1,
                             "the tensor {} has {} values, and an FP8 cache takes one scale", name,
                             scale.size());
    require<CheckpointError>(is_cache_scale(scale[0]), "the tensor {} is {}, expected 2^-20 to 128", name,
                             scale[0]);
    return scale[0];
  }
  return 1;
}

}  // namespace

CacheScales CacheScales::read(const Tensors& tensors, const std::string& module) {
  return {read_cache_scale(tensors, module, 'k'), read_cache_scale(tensors, module, 'v')};
}

bool CacheScales::is_among(std::string_view name) {
  constexpr std::string_view kEndings[] = {".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale"};
  return std::ranges::any_of(kEndings, [&](std::string_view ending) { return name.ends_with(ending); });
}

}  // namespace tercel
