#include <algorithm>

#include "operators/norm_weights.h"

namespace tercel::onnx {
namespace {

/// Of whole rows of a constant table.
class Gather final : public Operator {
 public:
  static bool accepts(const Node& node) {
    const Shape table = node.shape(0);
    return node.computes_in_one_type({0}) && table.size() == 2 && table[0] * table[1] > 0 &&
           node.integer("axis", 0) == 0;
  }

  explicit Gather(const Setup& setup) : table_(setup.matrix(0, "data", false)) {}

  void run(Call& call) const override {
    const Tensor indices = call.input(1, "indices");
    const auto count = static_cast<int32_t>(table_->outputs());
    std::vector<int32_t> rows = indices.integers(-count, count - 1);
    for (int32_t& row : rows) row += row < 0 ? count : 0;
    Shape shape = indices.shape;
    shape.push_back(table_->inputs());
    const Embed op{
        .table = table_.get(), .tokens = call.upload(rows), .output = call.output(0, shape).rows()};
    call.device().backend().embed(call.device().context({op.output.rows, op.output.columns}), op);
  }

 private:
  std::unique_ptr<Weight> table_;
};

class EmbedLayerNormalization final : public Operator {
 public:
  enum Input : size_t {
    kIds,
    kSegments,
    kWords,
    kPlaces,
    kSegmentTable,
    kGamma,
    kBeta,
    kMask,
    kPositions,
    kInputs
  };

  static bool accepts(const Node& node) {
    constexpr int64_t kWidest = 8192;
    return node.computes_in_one_type({kWords, kPlaces, kSegmentTable, kGamma, kBeta}) &&
           node.shape(kWords).size() == 2 && node.shape(kWords)[1] <= kWidest &&
           node.has_input(kSegments) == node.has_input(kSegmentTable);
  }

  explicit EmbedLayerNormalization(const Setup& setup)
      : words_(setup.matrix(kWords, "word_embedding", false)),
        places_(setup.matrix(kPlaces, "position_embedding", false)),
        segments_(setup.matrix(kSegmentTable, "segment_embedding", false)),
        weights_(setup, Norm::Kind::layer, kGamma, 1e-12F) {
    require(weights_.width() == words_->inputs(), "gamma has {} values, and a word {}", weights_.width(),
            words_->inputs());
  }

  void run(Call& call) const override {
    const Tensor ids = call.input(kIds, "input_ids").expect({kAny, kAny});
    const auto rows_of = [&](const Tensor& tensor, const Weight& table) {
      return call.upload(tensor.expect(ids.shape).integers(0, table.outputs() - 1));
    };
    Embed op{.table = words_.get(),
             .tokens = rows_of(ids, *words_),
             .position_table = places_.get(),
             .positions = call.upload(positions_of(call, ids)),
             .type_table = segments_.get(),
             .types = segments_ ? rows_of(call.input(kSegments, "segment_ids"), *segments_) : nullptr};
    const Shape shape{ids.shape[0], ids.shape[1], words_->inputs()};
    for (const size_t index : {0, 2}) {  // the second is not normed
      const Tensor output = call.output(index, shape);
      if (!output) continue;
      op.norm = index == 0 ? weights_.norm() : Norm{};
      op.output = output.rows();
      call.device().backend().embed(call.device().context({op.output.rows, op.output.columns}), op);
    }
    count_mask(call, ids);
  }

 private:
  std::vector<int32_t> positions_of(const Call& call, const Tensor& ids) const {
    const int32_t length = ids.size(1);
    const Tensor given = call.input(kPositions, "position_ids");
    std::vector<int32_t> positions(ids.count());
    if (given) {
      const auto rows =
          given.expect({given.size(0) == 1 ? 1 : ids.shape[0], length}).integers(0, places_->outputs() - 1);
      for (size_t i = 0; i < positions.size(); ++i) positions[i] = rows[i % rows.size()];
      return positions;
    }
    require(length <= places_->outputs(), "input_ids has {} tokens, and there are {} positions", length,
            places_->outputs());
    for (size_t i = 0; i < positions.size(); ++i) positions[i] = static_cast<int32_t>(i % length);
    return positions;
  }

  static void count_mask(const Call& call, const Tensor& ids) {
    const Tensor counts = call.output(1, {ids.shape[0]});
    const Tensor mask = call.input(kMask, "mask");
    for (int64_t b = 0; counts && b < ids.shape[0]; ++b) {
      const int32_t* row =
          mask ? reinterpret_cast<const int32_t*>(mask.expect(ids.shape).data) + b * ids.shape[1] : nullptr;
      reinterpret_cast<int32_t*>(counts.data)[b] =
          row ? static_cast<int32_t>(std::count(row, row + ids.shape[1], 1)) : 0;
    }
  }

  std::unique_ptr<Weight> words_;
  std::unique_ptr<Weight> places_;
  std::unique_ptr<Weight> segments_;
  NormWeights weights_;
};

}  // namespace

std::vector<Definition> embeddings() {
  using enum EmbedLayerNormalization::Input;
  return {{.domain = "",
           .name = "Gather",
           .versions = {1, 13},
           .inputs = 2,
           .outputs = 1,
           .attributes = {"axis"},
           .host_inputs = {1},
           .packed_inputs = {0},
           .accepts = Gather::accepts,
           .create = create<Gather>},
          {.domain = kMicrosoft,
           .name = "EmbedLayerNormalization",
           .versions = {1, 1},
           .inputs = kInputs,
           .outputs = 3,
           .attributes = {"epsilon", "mask_index_type"},
           .host_inputs = {kIds, kSegments, kMask, kPositions},
           .packed_inputs = {kWords, kPlaces, kSegmentTable, kGamma, kBeta},
           .host_outputs = {1},
           .accepts = EmbedLayerNormalization::accepts,
           .create = create<EmbedLayerNormalization>}};
}

}  // namespace tercel::onnx
