#include "backends/gpu/hopper/attention.h"

namespace tercel::gpu {

void launch_warpgroups(Stream* stream, const Plan& plan, const AttentionParams& params) {
  with_attention_form(params, [&]<class T, int kHead, bool kChanged>(AttentionForm<T, kHead, kChanged>) {
    hopper::Warpgroups<T, warpgroup_shape(kHead, kChanged), kChanged>::start(stream, plan, params);
  });
}

}  // namespace tercel::gpu
