#pragma once

#include "models/blocks/pass.h"
#include "models/model_weights.h"

namespace tercel {

/// Queues a layer's experts, which add their results to the residual stream.
inline void add_experts(const Pass& pass, const ExpertsSpec& spec, const ExpertsWeights& weights,
                        const Matrix& residual, const Norm& norm) {
  const auto [router, router_bias, adapters] = weights.router;
  if (pass.observe) pass.observe({.input = residual, .norm = norm, .weight = router, .bias = router_bias});
  pass.backend.experts(pass.context, {.input = residual,
                                      .norm = norm,
                                      .router = router,
                                      .router_bias = router_bias,
                                      .choice_bias = weights.choice_bias,
                                      .routing = spec.routing,
                                      .up = weights.up,
                                      .orders = weights.orders,
                                      .gating = spec.gating,
                                      .down = weights.down,
                                      .output = residual,
                                      .decode_rows = pass.batch.decode_rows});
}

}  // namespace tercel
