// One matrix instruction, on operands that are put straight into the lanes where the map says they belong.
#include "backends/gpu/kernels/collectives.h"
#include "backends/gpu/launchers.h"

namespace tercel::gpu {
namespace {

template <class T>
struct ProbeLanes {
  using Params = ProbeTiles*;
  static constexpr int kThreads = kLanes;
  static constexpr int kBlocksPerProcessor = 1;

  TERCEL_DEVICE static void run(const Params& tiles) {
    await_predecessor();
    const int lane = lane_index();
    Operand<T> x;
    OperandY<T> y;
    TERCEL_UNROLL
    for (int v = 0; v < Lanes::kValues; v += 2) {
      const float* pair = &tiles->x[Lanes::row(lane, Lanes::row_slot(v))][Lanes::column(lane, v)];
      x.pairs[v / 2] = make_pair<T>(pair[0], pair[1]);
    }
    TERCEL_UNROLL
    for (int v = 0; v < Lanes::kYValues; v += 2) {
      const float* pair = &tiles->y[Lanes::y(lane, v).row][Lanes::y(lane, v).column];
      y.pairs[v / 2] = make_pair<T>(pair[0], pair[1]);
    }
    Sums z{};
    multiply(z, x, y);
    for_each_sum(z, [&](int i, int j, float sum) { tiles->z[i][j] = sum; });
  }
};

}  // namespace

void launch_probe(Stream* stream, DType dtype, ProbeTiles* tiles) {
  with_half_type(dtype, [&]<class T>(T) { launch<ProbeLanes<T>>({stream, 1}, tiles); });
}

}  // namespace tercel::gpu
