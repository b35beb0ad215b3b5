#include "backends/gpu/plan.h"

#include <algorithm>

#include "core/check.h"

namespace tercel::gpu {

std::span<const std::string_view> kernel_names(const Device& device) {
  static constexpr std::string_view kNames[] = {
      "linear/few-rows",      "linear/short-tiles", "linear/tall-tiles",  "attention/query-tiles",
      "attention/split-keys", "linear/warpgroups",  "linear/dense-tiles", "attention/warpgroups"};
  return std::span(kNames).first(device.is_hopper ? std::size(kNames)
                                                  : static_cast<size_t>(Kernel::product_warpgroups));
}

std::optional<Kernel> forced_kernel(const Device& device, std::string_view name, std::string_view op) {
  if (name.empty()) return std::nullopt;
  const auto names = kernel_names(device);
  const auto found = std::ranges::find(names, name);
  require(found != names.end(), "there is no kernel named {}", quote(name));
  if (!name.starts_with(op)) return std::nullopt;
  return static_cast<Kernel>(found - names.begin());
}

bool is_aligned(const void* data, std::initializer_list<int64_t> distances) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 &&
         std::ranges::all_of(distances, [](int64_t distance) { return distance % kVector == 0; });
}

}  // namespace tercel::gpu
