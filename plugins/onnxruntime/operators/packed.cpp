// The operators that run a batch without its padding. Its offsets stay on the host, where they are checked.
#include <algorithm>
#include <numeric>

#include "operators/qkv.h"

namespace tercel::onnx {
namespace {

int32_t* integers_in(const Tensor& output) { return reinterpret_cast<int32_t*>(output.data); }

struct RemovePaddingOperator final : Operator {
  explicit RemovePaddingOperator(const Setup& /*setup*/) {}

  void run(Call& call) const override {
    const Tensor input = call.input(0, "input").expect({kAny, kAny, kAny});
    const int32_t batch = input.size(0);
    const int32_t width = input.size(1);
    const std::vector<int32_t> lengths =
        call.input(1, "sequence_token_count").expect({batch}).integers(0, width);
    require(input.rows().rows > 0 && input.rows().rows < kUnbounded,
            "input has shape {}, expected 1 to 2^30 tokens", input.shape);

    std::vector<int32_t> origins(int64_t{batch} * width);
    std::iota(origins.begin(), origins.end(), 0);
    std::stable_partition(origins.begin(), origins.end(),
                          [&](int32_t row) { return row % width < lengths[row / width]; });
    std::vector<int32_t> starts(batch + 1);
    std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);

    const Matrix packed = call.output(0, {starts.back(), input.shape[2]}).rows();
    call.device().backend().normalize(call.device().context({packed.rows, packed.columns}),
                                      {input.rows(), call.upload(origins), {}, packed});
    std::ranges::copy(origins, integers_in(call.output(1, {batch, width})));
    std::ranges::copy(starts, integers_in(call.output(2, {batch + 1})));
    *integers_in(call.output(3, {1})) = std::ranges::max(lengths);
  }
};

struct RestorePaddingOperator final : Operator {
  explicit RestorePaddingOperator(const Setup& /*setup*/) {}

  void run(Call& call) const override {
    const Tensor input = call.input(0, "input").expect({kAny, kAny});
    const Tensor offsets = call.input(1, "token_offset").expect({kAny, kAny});
    const std::vector<int32_t> origins = offsets.integers(0, offsets.count() - 1);
    std::vector<bool> is_seen(origins.size());
    for (const int32_t origin : origins) is_seen[origin] = true;
    require(std::ranges::count(is_seen, false) == 0 && input.shape[0] <= offsets.count(),
            "token_offset must name each place once, and have one for each token");
    const Tensor output = call.output(0, {offsets.shape[0], offsets.shape[1], input.shape[1]});
    call.device().backend().restore_padding(call.device().context(),
                                            {input.rows(), call.upload(origins), output.rows()});
  }
};

/// Its inputs are those of its `Source`, and then the offsets, the cumulative lengths and a bias.
template <class Source, size_t kOffsets>
class PackedAttention final : public Operator {
  static constexpr bool kProjects = std::is_same_v<Source, ProjectedQkv>;

 public:
  static bool accepts(const Node& node) {
    return node.computes_in_one_type({0, kOffsets + 2}) &&
           (kProjects ? ProjectedQkv::accepts(node) : GivenQkv::accepts(node, 2));
  }

  explicit PackedAttention(const Setup& setup) : source_(setup), scale_(setup.number("scale", 0)) {}

  void run(Call& call) const override {
    const auto [queries, keys, values] = read(call);
    const Tensor offsets = call.input(kOffsets, "token_offset").expect({kAny, kAny});
    const int32_t longest = offsets.size(1);
    const std::vector<int32_t> starts = call.input(kOffsets + 1, "cumulative_sequence_length")
                                            .expect({offsets.size(0) + 1})
                                            .integers(0, queries.tokens);
    const auto is_bad = [&](int32_t start, int32_t end) { return end < start || end - start > longest; };
    require(starts.front() == 0 && starts.back() == queries.tokens && keys.tokens == queries.tokens &&
                std::ranges::adjacent_find(starts, is_bad) == starts.end(),
            "cumulative_sequence_length must rise from 0 to {}, by up to {} at a time", queries.tokens,
            longest);

    Attention op = describe(queries, keys, values, scale_);
    const int32_t* uploaded = call.upload(starts);
    op.batch = queries.tokens > 0 ? offsets.size(0) : 0;
    op.query_extents = op.key_extents = {.starts = uploaded, .max_length = longest, .ends = uploaded + 1};
    add_bias(op, call.input(kOffsets + 2, "attention_bias"));
    attend(call, op, queries, keys, values,
           {as_one_sequence(call.output(0, {queries.tokens, int64_t{queries.heads} * values.size})),
            queries.heads});
  }

 private:
  static Tensor as_one_sequence(Tensor tensor) {
    tensor.shape.insert(tensor.shape.begin(), 1);
    return tensor;
  }

  Qkv read(Call& call) const {
    const auto input = [&](size_t index, const char* name) {
      return as_one_sequence(call.input(index, name));
    };
    if constexpr (kProjects) {
      return source_(call, input(0, "input"));
    } else {
      return source_(call, input(0, "query"), input(1, "key"), input(2, "value"));
    }
  }

  Source source_;
  float scale_;
};

}  // namespace

std::vector<Definition> packed_operators() {
  using Projected = PackedAttention<ProjectedQkv, 3>;
  using Given = PackedAttention<GivenQkv, 4>;
  return {{.domain = kMicrosoft,
           .name = "RemovePadding",
           .versions = {1, 1},
           .inputs = 2,
           .outputs = 4,
           .host_inputs = {1},
           .host_outputs = {1, 2, 3},
           .accepts = takes_activations,
           .create = create<RemovePaddingOperator>},
          {.domain = kMicrosoft,
           .name = "RestorePadding",
           .versions = {1, 1},
           .inputs = 2,
           .outputs = 1,
           .host_inputs = {1},
           .accepts = takes_activations,
           .create = create<RestorePaddingOperator>},
          {.domain = kMicrosoft,
           .name = "PackedAttention",
           .versions = {1, 1},
           .inputs = 6,
           .outputs = 1,
           .attributes = {"num_heads", "scale", "qkv_hidden_sizes"},
           .host_inputs = {3, 4},
           .packed_inputs = {1, 2},
           .accepts = Projected::accepts,
           .create = create<Projected>},
          {.domain = kMicrosoft,
           .name = "PackedMultiHeadAttention",
           .versions = {1, 1},
           .inputs = 7,
           .outputs = 1,
           .attributes = {"num_heads", "scale", "mask_filter_value"},
           .host_inputs = {4, 5},
           .accepts = Given::accepts,
           .create = create<Given>}};
}

}  // namespace tercel::onnx
