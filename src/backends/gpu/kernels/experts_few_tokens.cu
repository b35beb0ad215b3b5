// One projection of the experts of a few tokens, whose time is that of reading just their weights.
//
// A block takes the same strips of all of one token's experts, and each warp streams those of one expert.
// Every block routes its token for itself, which is quicker than a launch. The first projection norms the
// token and gates. The second fills its rings while the first still runs, and adds up the experts at the end.
#include "backends/gpu/kernels/expert_epilogue.h"
#include "backends/gpu/kernels/norm.h"
#include "backends/gpu/kernels/strip_stream.h"
#include "core/routing.h"

namespace tercel::gpu {
namespace {

template <class Weights>
class FewExperts {
 public:
  using Params = FewExpertsParams;
  static constexpr int kThreads = FewRowsShape::kMostWarps * kLanes;
  static constexpr int kBlocksPerProcessor = 2;                        // its own, and the next kernel's
  static constexpr int kSharedBytes = portable_shared_bytes(kFamily);  // but for Hopper's plans

  TERCEL_DEVICE static void run(const Params& params) {
    const FewExperts block(params);
    // The second projection starts only once the first has seen the router finish.
    const bool is_first = params.product.op.gated;
    if (is_first) await_predecessor();
    block.choose();
    StripStream<Weights> stream(params.product.weight, block.tiling_.ring, block.walk(),
                                block.input(is_first ? 0 : block.rank()), 1);
    const auto opening = [&](int strip) { return first_sums(params.product, strip, 0); };
    const Sums first = opening(stream.first_strip());
    if (is_first) {
      block.norm_token();
    } else {
      block.weigh();
      await_predecessor();
      block.fetch_hidden();
    }
    sync_block();

    stream.multiply(first, opening, [&](int strip, const Sums& total) { block.keep(strip, total); });
    sync_block();
    is_first ? block.finish_pairs() : block.add_experts();
  }

 private:
  using T = typename Weights::Value;
  static constexpr int kHeld = 2;

  TERCEL_DEVICE explicit FewExperts(const Params& params)
      : params_(params),
        product_(params.product),
        tiling_(product_.few_rows),
        token_(block_index() / tiling_.blocks),
        strips_(strips_of_block(tiling_, block_index() % tiling_.blocks)) {}

  TERCEL_DEVICE int threads() const { return tiling_.warps * kLanes; }
  TERCEL_DEVICE int chosen() const { return params_.route.routing.chosen; }
  /// Of this warp's expert. A *crew* has a warp for each rank.
  TERCEL_DEVICE int rank() const { return uniform(warp_index()) % chosen(); }
  /// The first of the block's strips in this warp's expert.
  TERCEL_DEVICE int first_strip() const {
    return uniform(router().experts[rank()]) * params_.projection.strips + strips_.begin;
  }

  TERCEL_DEVICE T* input(int row) const {
    return reinterpret_cast<T*>(shared_memory()) +
           row * shared_stride(product_.weight.padded_inputs(), kFamily);
  }
  /// The block's outputs of one expert.
  TERCEL_DEVICE float* sums(int rank) const {
    return reinterpret_cast<float*>(shared_memory() + tiling_.sums_offset) + rank * tiling_.strips * kTile;
  }
  /// It follows the sums, and the norm's scratch that they first serve as.
  TERCEL_DEVICE TokenRouter& router() const {
    return *reinterpret_cast<TokenRouter*>(sums(0) + std::max(chosen() * tiling_.strips, 2) * kTile);
  }

  TERCEL_DEVICE void choose() const {
    const RouteParams& route = params_.route;
    router().choose(route.routing, route.logits + token_ * route.routing.experts, route.choice_bias,
                    AcrossBlock{threads()});
  }

  TERCEL_DEVICE void weigh() const {
    if (thread_index() < chosen()) router().weigh(params_.route.routing, thread_index());
  }

  TERCEL_DEVICE RecordWalk walk() const {
    const int crew = uniform(warp_index()) / chosen();
    const int first = first_strip();
    const int end = first + strips_.size();
    return {{crew < tiling_.crews ? first + crew : end, end}, tiling_.crews, {0, product_.weight.chunks}};
  }

  TERCEL_DEVICE void norm_token() const {
    const Linear& op = product_.op;
    const Matrix token{static_cast<float*>(op.input.data) + token_ * op.input.stride, DType::float32, 1,
                       op.input.columns};
    const NormalizeParams staging{
        {token, nullptr, op.norm, {input(0), dtype_of<T>(), 1, product_.weight.padded_inputs()}}};
    const Team team{norm_warps(token.columns, kLanes), sums(0)};
    const NormRow row(staging, team.index(), team);
    const int width = team.index() == 0 ? static_cast<int>(token.columns) : 0;
    product_.input_is_plain ? row.normalize_plain(NormRow::Held<kHeld>(op.norm.weight, width, team))
                            : row.normalize();
  }

  TERCEL_DEVICE void fetch_hidden() const {
    TERCEL_LOOP
    for (int rank = 0; rank < chosen(); ++rank) fetch_row(product_, token_ * chosen() + rank, input(rank), 0);
    commit_copies();
    await_copies<0>();
  }

  TERCEL_DEVICE void keep(int strip, const Sums& total) const {
    float* to = sums(rank()) + (strip - first_strip()) * kTile;
    for_each_sum(total, [&](int output, int row, float sum) {
      if (row == 0) to[output] = sum;
    });
  }

  TERCEL_DEVICE Epilogue::Values sums_at(int rank, int output) const {
    return read_vector<Epilogue::kWidth>(sums(rank) + output, DType::float32, kWhole);
  }

  TERCEL_DEVICE void finish_pairs() const {
    const int outputs = strips_.size() * kTile;
    TERCEL_LOOP
    for (int i = thread_index() * Epilogue::kWidth; i < chosen() * outputs;
         i += threads() * Epilogue::kWidth) {
      finish_pair(product_, params_.projection, token_ * chosen() + i / outputs,
                  strips_.begin * kTile + i % outputs, sums_at(i / outputs, i % outputs));
    }
  }

  TERCEL_DEVICE void add_experts() const {
    TERCEL_LOOP
    for (int i = thread_index() * Epilogue::kWidth; i < strips_.size() * kTile;
         i += threads() * Epilogue::kWidth) {
      add_results(
          product_.op.output, token_, strips_.begin * kTile + i, chosen(),
          [&](int rank) { return router().weights[rank]; },
          [&](int rank) { return Epilogue::in_full(product_, sums_at(rank, i)); });
    }
  }

  const Params& params_;
  const ProductParams& product_;
  const FewRowsTiling& tiling_;
  int token_;
  Range strips_;  ///< the block's, within an expert
};

}  // namespace

void launch_few_experts(Stream* stream, const Plan& plan, const FewExpertsParams& params) {
  with_format(params.product.weight, [&](auto format) {
    launch<FewExperts<decltype(format)>>(
        {stream, plan.blocks, plan.shared_bytes, plan.few_rows.warps * kLanes}, params);
  });
}

}  // namespace tercel::gpu
