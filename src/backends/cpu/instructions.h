// Which instructions the kernels use. To test or time a lesser processor's, name those to leave out in the
// environment: TERCEL_CPU_WITHOUT=avx512,dot.
#pragma once

#include <string>

namespace tercel::cpu {

struct Instructions {
  std::string name;
  bool has_dot;       ///< one instruction adds the products of four bytes: VNNI, or Arm's SDOT
  bool has_bfloat16;  ///< likewise of two bfloat16 values
};

/// The first call settles Highway's choice too, so it must come before any kernel.
const Instructions& instructions();

}  // namespace tercel::cpu
