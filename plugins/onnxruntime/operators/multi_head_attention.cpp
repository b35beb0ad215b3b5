// Microsoft's MultiHeadAttention, and its Attention, which projects its own input.
#include <algorithm>

#include "operators/key_mask.h"
#include "operators/qkv.h"

namespace tercel::onnx {
namespace {

class Padded : public Operator {
 protected:
  explicit Padded(const Setup& setup)
      : scale_(setup.number("scale", 0)),
        filter_(setup.number("mask_filter_value", -10000)),
        is_causal_(setup.integer("unidirectional", 0) == 1) {}

  /// `held` of the keys are the past.
  void finish(Call& call, const Qkv& qkv, int32_t held, const Tensor& mask, const Tensor& bias) const {
    const auto& [queries, keys, values] = qkv;
    Attention op = describe(queries, keys, values, scale_);
    if (is_causal_) hide_later_keys(call, op, held);
    add_masks(call, op, mask, filter_, bias);
    attend(call, op, queries, keys, values,
           {call.output(0, {queries.batch, queries.tokens, int64_t{queries.heads} * values.size}),
            queries.heads});
  }

 private:
  /// As in ONNX Runtime's CPU provider, query i sees the past and the new keys up to i, but the last query
  /// sees every key. A window can say that unless there are several queries and still more new keys.
  static void hide_later_keys(Call& call, Attention& op, int32_t held) {
    const int64_t queries = op.query_extents.max_length;
    const int64_t keys = op.key_extents.max_length;
    if (queries <= 1) return;
    if (held + queries >= keys) {
      op.window = {.right = held, .top_left = true};
      return;
    }
    std::vector<uint8_t> seen(queries * keys);
    for (int64_t i = 0; i < queries; ++i)
      std::fill_n(seen.begin() + i * keys, i + 1 == queries ? keys : held + i + 1, 1);
    op.changes.mask = call.upload(seen);
    op.changes.mask_strides = {.query = keys};
  }

  float scale_;
  float filter_;
  bool is_causal_;
};

class MultiHeadAttention final : public Padded {
 public:
  enum Input : size_t { kQuery, kKey, kValue, kBias, kMask, kScoreBias, kPastKey, kPastValue, kInputs };

  static bool accepts(const Node& node) {
    const bool has_cache = node.has_input(kPastKey) || node.has_output(1) || node.has_output(2);
    return GivenQkv::accepts(node, 3) &&
           node.computes_in_one_type({kQuery, kScoreBias, kPastKey, kPastValue}) &&
           (!has_cache || node.shape(kKey).size() == 3);
  }

  explicit MultiHeadAttention(const Setup& setup) : Padded(setup), qkv_(setup) {}

  void run(Call& call) const override {
    const auto [queries, keys, values] =
        qkv_(call, call.input(kQuery, "query"), call.input(kKey, "key"), call.input(kValue, "value"));
    const Qkv all{queries, keys.after(call, call.input(kPastKey, "past_key"), 1),
                  values.after(call, call.input(kPastValue, "past_value"), 2)};
    finish(call, all, all.keys.tokens - keys.tokens, call.input(kMask, "key_padding_mask"),
           call.input(kScoreBias, "attention_bias"));
  }

 private:
  GivenQkv qkv_;
};

class ProjectedAttention final : public Padded {
 public:
  enum Input : size_t { kInput, kWeights, kBias, kMask, kPast, kScoreBias, kInputs };

  static bool accepts(const Node& node) {
    return ProjectedQkv::accepts(node) && node.computes_in_one_type({kInput, kPast, kScoreBias}) &&
           node.shape(kMask).size() < 4 && node.integer("do_rotary", 0) == 0 &&
           node.integer("past_present_share_buffer", 0) == 0;
  }

  explicit ProjectedAttention(const Setup& setup) : Padded(setup), qkv_(setup) {}

  void run(Call& call) const override {
    const auto [queries, keys, values] = qkv_(call, call.input(kInput, "input"));
    const Tensor past = call.input(kPast, "past");
    const int32_t held = past ? past.expect({2, keys.batch, keys.heads, kAny, keys.size}).size(3) : 0;
    const Tensor present = call.output(1, {2, keys.batch, keys.heads, held + keys.tokens, keys.size});
    require(keys.size == values.size || (!past && !present), "with a cache, keys and values must be as wide");
    const Qkv all{queries, keys.after(call, half(past, 0), half(present, 0)),
                  values.after(call, half(past, 1), half(present, 1))};
    finish(call, all, held, call.input(kMask, "mask_index"), call.input(kScoreBias, "attention_bias"));
  }

 private:
  /// A cache holds the keys, and then the values.
  static Tensor half(Tensor cache, int64_t index) {
    if (!cache) return cache;
    cache.shape.erase(cache.shape.begin());
    cache.data += index * cache.count() * size_of(cache.dtype());
    return cache;
  }

  ProjectedQkv qkv_;
};

}  // namespace

std::vector<Definition> multi_head_attentions() {
  using Given = MultiHeadAttention;
  using Projected = ProjectedAttention;
  return {{.domain = kMicrosoft,
           .name = "MultiHeadAttention",
           .versions = {1, 1},
           .inputs = Given::kInputs,
           .outputs = 3,
           .attributes = {"num_heads", "scale", "unidirectional", "mask_filter_value"},
           .host_inputs = {Given::kMask},
           .accepts = Given::accepts,
           .create = create<Given>},
          {.domain = kMicrosoft,
           .name = "Attention",
           .versions = {1, 1},
           .inputs = Projected::kInputs,
           .outputs = 2,
           .attributes = {"num_heads", "scale", "unidirectional", "mask_filter_value", "qkv_hidden_sizes",
                          "do_rotary", "past_present_share_buffer"},
           .host_inputs = {Projected::kMask},
           .packed_inputs = {Projected::kWeights, Projected::kBias},
           .accepts = Projected::accepts,
           .create = create<Projected>}};
}

}  // namespace tercel::onnx
