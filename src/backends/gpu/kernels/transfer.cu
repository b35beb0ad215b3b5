// A small copy to or from pinned host memory, with a word for each thread.
#include "backends/gpu/kernels/collectives.h"
#include "backends/gpu/launchers.h"

namespace tercel::gpu {
namespace {

struct Transfer {
  using Params = TransferParams;
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerProcessor = 4;

  TERCEL_DEVICE static void run(const Params& params) {
    await_predecessor();
    const int word = block_index() * kThreads + thread_index();
    if (word < params.words) params.to[word] = params.from[word];
  }
};

}  // namespace

void launch_transfer(Stream* stream, const TransferParams& params) {
  launch<Transfer>({stream, ceil_div(params.words, Transfer::kThreads)}, params);
}

}  // namespace tercel::gpu
