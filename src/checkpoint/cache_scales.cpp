#include "checkpoint/cache_scales.h"

#include <algorithm>

#include "core/attention_checks.h"
#include "core/check.h"

namespace tercel {
namespace {

using Endings = std::initializer_list<std::string_view>;

/// Quantizers put a scale in the attention module itself, or in any one of its children.
std::vector<std::string> names_beside(const Tensors& tensors, const std::string& projection,
                                      Endings endings) {
  const std::string module = projection.substr(0, projection.rfind('.') + 1);
  std::vector<std::string> names;
  for (auto it = tensors.all().lower_bound(module);
       it != tensors.all().end() && it->first.starts_with(module); ++it) {
    if (std::ranges::any_of(endings, [&](std::string_view ending) { return it->first.ends_with(ending); }))
      names.push_back(it->first);
  }
  return names;
}

float read_cache_scale(const Tensors& tensors, const std::string& projection, Endings endings) {
  float largest = 0;
  for (const std::string& name : names_beside(tensors, projection, endings)) {
    for (const float scale : tensors.floats(name, tensors.at(name).shape)) {
      require<CheckpointError>(is_cache_scale(scale), "the tensor {} has the scale {}, expected 2^-20 to 128",
                               name, scale);
      largest = std::max(largest, scale);
    }
  }
  return largest > 0 ? largest : 1;
}

}  // namespace

CacheScales CacheScales::read(const Tensors& tensors, const std::string& projection) {
  return {read_cache_scale(tensors, projection, {".k_scale", ".kv_scale", ".k_proj.output_scale"}),
          read_cache_scale(tensors, projection, {".v_scale", ".kv_scale", ".v_proj.output_scale"})};
}

std::vector<std::string> CacheScales::tensors_beside(const Tensors& tensors, const std::string& projection) {
  return names_beside(
      tensors, projection,
      {".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale", ".k_proj.output_scale",
       ".v_proj.output_scale", ".q_proj.output_scale", ".k_zero_point", ".v_zero_point", ".q_zero_point"});
}

}  // namespace tercel
