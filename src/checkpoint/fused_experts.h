// A file may hold all of a layer's experts in one tensor, whose first dimension counts them. Each expert's
// share then gets a name of its own, so that every format's reader takes it for an ordinary layer:
//
//   Stored                                Expert 3's share
//   mlp.experts.down_proj                 mlp.experts.3.down_proj.weight
//   mlp.experts.down_proj_scale_inv       mlp.experts.3.down_proj.weight_scale_inv
//   mlp.experts.gate_up_proj_bias         mlp.experts.3.gate_up_proj.bias, and likewise _blocks and _scales
//   blk.0.ffn_down_exps.weight (GGUF)     blk.0.exps.3.ffn_down.weight
#pragma once

#include "checkpoint/tensors.h"

namespace tercel {

Tensors split_experts(const Tensors& stored);

}  // namespace tercel
