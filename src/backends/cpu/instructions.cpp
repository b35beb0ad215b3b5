#include "backends/cpu/instructions.h"

#include <cstdlib>
#include <sstream>

#include "core/check.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/instructions.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

namespace tercel::cpu::HWY_NAMESPACE {
namespace {

int64_t own_target() { return HWY_TARGET; }

}  // namespace
}  // namespace tercel::cpu::HWY_NAMESPACE

#if HWY_ONCE
#if HWY_ARCH_X86
#include <cpuid.h>
#elif HWY_ARCH_ARM_A64
#include <sys/auxv.h>
#endif

namespace tercel::cpu {
namespace {

HWY_EXPORT(own_target);

/// Highway's own target for VNNI wants much else, which shuts out Cascade Lake and every processor with AVX2.
bool has_dot([[maybe_unused]] int64_t target) {
#if HWY_ARCH_X86
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  if (target > HWY_AVX2 || !__get_cpuid_count(7, target == HWY_AVX2 ? 1 : 0, &eax, &ebx, &ecx, &edx))
    return false;
  return (target == HWY_AVX2 ? eax & bit_AVXVNNI : ecx & bit_AVX512VNNI) != 0;
#elif HWY_ARCH_ARM_A64
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

/// Some of Intel's processors have it too, but only on AMD's is it known to beat two multiply-adds.
bool has_bfloat16([[maybe_unused]] int64_t target) {
#if HWY_ARCH_X86
  return target < HWY_AVX2 && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

Instructions choose() {
  constexpr int64_t kAvx512 = HWY_AVX2 - 1;  // better targets have lower bits
  bool wants_dot = true;
  const char* without = std::getenv("TERCEL_CPU_WITHOUT");
  std::istringstream names(without ? without : "");
  for (std::string name; std::getline(names, name, ',');) {
    require(name == "avx512" || name == "dot", "TERCEL_CPU_WITHOUT names '{}': expected avx512 or dot", name);
    if (name == "avx512") hwy::DisableTargets(kAvx512);
    if (name == "dot") wants_dot = false;
  }
  // Not from `hwy::SupportedTargets`, which in some releases also undoes the disabling.
  const int64_t best = HWY_DYNAMIC_DISPATCH(own_target)();
  Instructions chosen{(best & kAvx512) != 0 ? "AVX-512" : hwy::TargetName(best), wants_dot && has_dot(best),
                      wants_dot && has_bfloat16(best)};
  if (chosen.has_dot) chosen.name += HWY_ARCH_X86 ? " with VNNI" : " with SDOT";
  if (chosen.has_bfloat16) chosen.name += " and BF16";
  return chosen;
}

}  // namespace

const Instructions& instructions() {
  static const Instructions chosen = choose();
  return chosen;
}

}  // namespace tercel::cpu
#endif
