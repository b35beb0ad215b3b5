#include "tercel/dtype.h"

#include "core/check.h"

namespace tercel {

std::string_view name_of(DType dtype) {
  if (dtype == DType::float32) return "float32";
  if (dtype == DType::float8) return "float8";
  return dtype == DType::float16 ? "float16" : "bfloat16";
}

DType parse_dtype(std::string_view name) {
  if (name == "float32" || name == "fp32") return DType::float32;
  if (name == "float16" || name == "fp16" || name == "half") return DType::float16;
  if (name == "bfloat16" || name == "bf16") return DType::bfloat16;
  fail("unknown dtype {}: expected float32, float16 or bfloat16", quote(name));
}

}  // namespace tercel
