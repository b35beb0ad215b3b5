// The main loops of Hopper's GEMM by warpgroups for FP8 inputs, which the tensor cores multiply twice as
// fast.
//
// The weights stay in the records that the other kernels read, and a few instructions turn a lane's codes
// into an FP8 operand. The tensor cores keep only about 14 bits of a sum. Where scales change from one group
// of inputs to the next, each group's sums are *promoted*: scaled, and added up in float32.
#include "backends/gpu/hopper/linear.h"
#include "backends/gpu/kernels/online_softmax.h"

namespace tercel::gpu::hopper {
namespace {

constexpr uint32_t kEachByte = 0x01010101;

/// A lane's share of a chunk of one strip, as operands for 32 inputs each.
template <class Weights>
class Fp8Reader {
  using T = typename Weights::Value;
  static constexpr bool kIsInt4 = Weights::kFormat == Format::nibbles;

 public:
  /// A second record, if the chunk has one, is a slab further on.
  TERCEL_DEVICE Fp8Reader(const PackedWeight& weight, const std::byte* record)
      : weight_(weight), record_(record) {
    if constexpr (kIsInt4) {
      const Entries zeros = weight.has_zeros ? entries(1) : kEight<T> * kBothHalves;
      TERCEL_UNROLL
      for (int slot = 0; slot < Lanes::kRows; ++slot)
        zeros_[slot] = static_cast<uint32_t>(value_of(zeros, slot)) * kEachByte;
    }
  }

  /// Half of the chunk.
  TERCEL_DEVICE void read(int half, Operand<T> (&operands)[2]) const {
    if constexpr (kIsInt4) {
      const auto words = packet(record_, half);
      TERCEL_UNROLL
      for (int i = 0; i < 8; ++i)
        operands[i / 4].pairs[i % 4] = centred(words.at[i / 2] >> i % 2 * 4 & 0xf * kEachByte, zeros_[i % 2]);
    } else {
      TERCEL_UNROLL
      for (int step = 0; step < 2; ++step) {
        const auto words = packet(record_ + half * ProductShape::slab_bytes(weight_), step);
        TERCEL_UNROLL
        for (int i = 0; i < 4; ++i)
          operands[step].pairs[i] =
              permute_bytes(words.at[i / 2 * 2], words.at[i / 2 * 2 + 1], i % 2 == 0 ? 0x6240 : 0x7351);
      }
    }
  }

  /// What brings the products of each of the lane's rows to the weight's unit.
  TERCEL_DEVICE RowValues scales() const {
    constexpr bool kIsFloat16 = std::is_same_v<T, Float16>;
    const Entries stored = entries(0);
    RowValues scales;
    TERCEL_UNROLL
    for (int slot = 0; slot < Lanes::kRows; ++slot) {
      // These undo `PackedWeight::gain`, and for int4 the steps of `centred`.
      const float lowered = subnormal_place(slot, dtype_of<T>(), weight_.has_zeros) > 0 ? 16 : 1;
      const float factor = !kIsInt4                 ? (kIsFloat16 ? 0x1p-8F : 0x1p-120F)
                           : weight_.expands_by_fma ? (kIsFloat16 ? 0x1p-15F : 0x1p-124F) * lowered
                                                    : 0x1p9F;
      scales.at[slot] = value_of(stored, slot) * factor;
    }
    return scales;
  }

 private:
  TERCEL_DEVICE static Packet<uint32_t> packet(const std::byte* record, int index) {
    return reinterpret_cast<const Packet<uint32_t>*>(record)[index * kLanes + lane_index()];
  }
  TERCEL_DEVICE Entries entries(int row) const {
    return reinterpret_cast<const Entries*>(record_ + PackedWeight::kCodeBytes +
                                            row * PackedWeight::kGroupBytes)[Lanes::row(lane_index(), 0)];
  }
  TERCEL_DEVICE static float value_of(Entries entries, int slot) {
    return to_float(bits_as<T>(static_cast<uint16_t>(entries >> 16 * slot)));
  }

  /// Four of code - zero, each as a sign and a magnitude. FP8 counts evenly up to 15, in steps of 2^-9.
  TERCEL_DEVICE static uint32_t centred(uint32_t codes, uint32_t zeros) {
    return mask_and_set(zeros + 0x7f * kEachByte - codes, 0x80 * kEachByte, __vabsdiffu4(codes, zeros));
  }

  const PackedWeight& weight_;
  const std::byte* record_;
  uint32_t zeros_[Lanes::kRows] = {};
};

enum class Promotion : uint8_t { none, by_weights, by_both };  ///< whose scales change from group to group

template <class Weights, int kRows, Promotion kPromotion>
class Fp8Block : public ProductBlock<Weights, kRows, true> {
  using Block = ProductBlock<Weights, kRows, true>;
  using T = typename Weights::Value;
  using Reader = Fp8Reader<Weights>;
  static constexpr int kTiles = kRows / kTile;

 public:
  using Block::Block;
  using Block::product;
  using typename Block::Turn;
  static constexpr int kMostGroups = Block::shape().most_groups;
  static constexpr bool kLendsRegisters = kRows >= 128;

  TERCEL_DEVICE static Sums opening(int /*strip*/) { return {}; }

  TERCEL_DEVICE void multiply(int strip, Sums (&sums)[kTiles]) {
    const Turn last = kPromotion == Promotion::none ? multiply_through(sums) : multiply_by_groups(sums);
    const RowValues weight_scales =
        kPromotion == Promotion::none ? reader_of(last).scales() : RowValues{1, 1};
    const Sums bias = first_sums(product, strip, 0);
    for_each_scale(last, [&](int t, int v, float input_scale) {
      const float scale = weight_scales.at[Lanes::row_slot(v)];
      float& sum = sums[t].values[v];
      sum = fmaf(sum, kPromotion == Promotion::by_both ? scale : scale * input_scale, bias.values[v]);
    });
    release_after_reads(last);
  }

 private:
  TERCEL_DEVICE Reader reader_of(Turn turn) const {
    const int strip = Block::group() * Block::kRecords * kGroupWarps + warp_index() % kGroupWarps;
    return {product.weight, this->weights(turn.stage) + strip * product.weight.record_bytes};
  }

  /// The warp's own reads of the stage must be done, and not only the tensor cores'.
  TERCEL_DEVICE void release_after_reads(Turn turn) const {
    sync_warp();
    Block::release(turn);
  }

  /// Calls `f(tile, value, scale)` for each of the lane's sums, with its row's scale in this stage.
  template <class F>
  TERCEL_DEVICE void for_each_scale(Turn turn, const F& f) const {
    const float* scales = this->scales(turn.stage) + lane_column();
    TERCEL_UNROLL
    for (int i = 0; i < kTiles * Lanes::kValues; i += 4) {
      const auto pair = *reinterpret_cast<const Packet<float, 2>*>(scales + 2 * i);
      TERCEL_UNROLL
      for (int j = i; j < i + 4; ++j) f(j / Lanes::kValues, j % Lanes::kValues, pair.at[j % 2]);
    }
  }

  TERCEL_DEVICE static void start_half(const Reader& reader, Turn turn, int half, bool adds,
                                       Sums (&sums)[kTiles]) {
    Operand<T> operands[2];
    reader.read(half, operands);
    pin(operands);
    const Panels rows(Block::input(turn.stage), kRows);
    begin_products();
    TERCEL_UNROLL
    for (int i = 0; i < 2; ++i)
      multiply_fp8_async<kTiles>(sums, operands[i].pairs, rows.at(0, (2 * half + i) * kTile), adds || i > 0);
    commit_products();
  }

  // These return the last stage, which they have not released.

  TERCEL_DEVICE Turn multiply_through(Sums (&sums)[kTiles]) {
    Turn turn{-1};
    int chunks = this->chunks().size();
    TERCEL_LOOP
    do {
      const Turn previous = turn;
      turn = this->await_stage();
      const Reader reader = reader_of(turn);
      start_half(reader, turn, 0, true, sums);
      await_products<1>();
      Block::release(previous);
      start_half(reader, turn, 1, true, sums);
      await_products<1>();
    } while (--chunks > 0);
    await_products<0>();
    pin(sums);
    return turn;
  }

  TERCEL_DEVICE Turn multiply_by_groups(Sums (&sums)[kTiles]) {
    TERCEL_LOOP
    for (int chunks = this->chunks().size();; --chunks) {
      const Turn turn = this->await_stage();
      const Reader reader = reader_of(turn);
      Sums group[kTiles];
      start_half(reader, turn, 0, false, group);
      start_half(reader, turn, 1, true, group);
      const RowValues weight_scales = reader.scales();
      await_products<0>();
      pin(group);
      for_each_scale(turn, [&](int t, int v, float input_scale) {
        const float scale = weight_scales.at[Lanes::row_slot(v)];
        float& sum = sums[t].values[v];
        sum = fmaf(group[t].values[v], kPromotion == Promotion::by_both ? scale * input_scale : scale, sum);
      });
      if (chunks == 1) return turn;
      pin(sums);
      release_after_reads(turn);
    }
  }
};

template <class Weights, Promotion kPromotion>
void start(Stream* stream, const Plan& plan, const ProductParams& params) {
  const RoundedRows& rounded = params.rounded;
  const Matrix pairs{rounded.codes, DType::float16, params.op.output.rows, rounded.width / 2,
                     rounded.width / 2};
  constexpr int kMostRows = kPromotion == Promotion::none ? 256 : 128;
  const int rows = plan.warpgroups.rows;
  const auto kernel = rows == 64    ? WarpgroupProduct<Fp8Block<Weights, 64, kPromotion>>::start
                      : rows == 128 ? WarpgroupProduct<Fp8Block<Weights, 128, kPromotion>>::start
                                    : WarpgroupProduct<Fp8Block<Weights, kMostRows, kPromotion>>::start;
  kernel(stream, plan, params, pairs);
}

}  // namespace
}  // namespace tercel::gpu::hopper

namespace tercel::gpu {

void launch_fp8_warpgroups(Stream* stream, const Plan& plan, const ProductParams& params) {
  using enum hopper::Promotion;
  with_half_type(params.weight.dtype, [&]<class T>(T) {
    if (params.weight.format == Format::nibbles)
      return hopper::start<QuantizedFormat<T, Format::nibbles>, by_weights>(stream, plan, params);
    using Bytes = QuantizedFormat<T, Format::bytes>;
    params.weight.promotes ? hopper::start<Bytes, by_both>(stream, plan, params)
                           : hopper::start<Bytes, none>(stream, plan, params);
  });
}

}  // namespace tercel::gpu
