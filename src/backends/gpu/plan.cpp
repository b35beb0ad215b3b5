#include "backends/gpu/plan.h"

#include <algorithm>

#include "core/check.h"

namespace tercel::gpu {

namespace {

constexpr std::string_view kKernelNames[] = {
    "linear/few-rows",          "linear/short-tiles",      "linear/tall-tiles",  "attention/query-tiles",
    "attention/split-keys",     "linear/warpgroups",       "linear/dense-tiles", "attention/warpgroups",
    "attention/split-keys-tma", "attention/shared-prefix", "experts/few-tokens", "experts/short-tiles",
    "experts/tall-tiles",       "experts/warpgroups"};

std::string describe_tiles(const Plan& plan) {
  switch (plan.kernel) {
    case Kernel::few_rows:
    case Kernel::few_experts: return fmt::format(" of {} outputs", plan.few_rows.strips * kTile);
    case Kernel::product_warpgroups:
    case Kernel::expert_warpgroups:
      return fmt::format(", tiles of {} by {}{}{}", plan.warpgroups.rows, plan.warpgroups.groups * kGroupRows,
                         plan.warpgroups.sharers > 1 ? ", multicast" : "",
                         plan.warpgroups.is_fp8 ? ", FP8 tensor cores" : "");
    case Kernel::dense_tiles:
      return fmt::format(", tiles of {} by {}{}", kDenseShapes[plan.dense.shape].rows,
                         kDenseShapes[plan.dense.shape].columns, plan.dense.cluster > 1 ? ", multicast" : "");
    case Kernel::attention_warpgroups:
      return fmt::format(", tiles of {} queries by {} head{}", plan.attention.queries, plan.attention.heads,
                         plan.attention.heads > 1 ? "s" : "");
    default: return "";
  }
}

}  // namespace

std::string to_string(const Plan& plan) {
  std::string text = fmt::format("{}: {} blocks{}", kKernelNames[static_cast<size_t>(plan.kernel)],
                                 plan.blocks, describe_tiles(plan));
  if (plan.splits > 1) text += fmt::format(", {} {}", plan.rows > 0 ? "split-K" : "split-KV", plan.splits);
  if (const Cost& cost = plan.cost; cost.total() > 0) {
    text += fmt::format("; estimated microseconds: main loop {:.1f}, epilogues {:.1f}, L2 traffic {:.1f}",
                        cost.main_loop, cost.epilogues, cost.traffic);
  }
  return text;
}

std::span<const std::string_view> kernel_names(const Device& device) {
  return std::span(kKernelNames)
      .first(static_cast<size_t>(device.is_hopper ? Kernel::shared_prefix : Kernel::product_warpgroups));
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
