// How the products fetch a weight's records and turn them into operands. The weight is always X: its
// outputs are the rows of a tile. Each format has
//   Stream(weight, strip, chunk)   whose `fetch` has a warp copy the next record to shared memory, and
//   Reader(weight, record)         whose `step(s)`, for each s in turn, is the record's next 16 inputs.
#pragma once

#include <type_traits>

#include "backends/gpu/kernels/collectives.h"

namespace tercel::gpu {

template <class T>
struct DenseFormat {
  using Value = T;
  static constexpr Format kFormat = Format::dense;
  static constexpr int kDepth = depth_of(kFormat);
  static constexpr int kStride = kDepth + kVector;

  class Stream {
   public:
    Stream() = default;
    TERCEL_DEVICE Stream(const PackedWeight& weight, int strip, int chunk)
        : from_(reinterpret_cast<const T*>(weight.data) +
                (int64_t{strip} * kTile + row()) * weight.padded_inputs() + chunk * kDepth + column()),
          chunk_(chunk) {}

    TERCEL_DEVICE void fetch(const PackedWeight& weight, std::byte* record) {
      const int stride = weight.padded_inputs();
      TERCEL_UNROLL
      for (int i = 0; i < kTile; i += kLanes / kVectors) {
        stream_async(reinterpret_cast<T*>(record) + (row() + i) * kStride + column(), from_ + i * stride);
      }
      from_ += kDepth;
      if (++chunk_ == weight.chunks) {
        chunk_ = 0;
        from_ += (kTile - 1) * stride;
      }
    }

   private:
    static constexpr int kVectors = kDepth / kVector;
    TERCEL_DEVICE static int row() { return lane_index() / kVectors; }
    TERCEL_DEVICE static int column() { return lane_index() % kVectors * kVector; }

    const T* from_;
    int chunk_;
  };

  class Reader {
   public:
    Reader() = default;
    TERCEL_DEVICE Reader(const PackedWeight&, const std::byte* record)
        : tile_(reinterpret_cast<const T*>(record)) {}

    TERCEL_DEVICE Operand<T> step(int step) const { return load_x(tile_ + step * kTile, kStride); }

   private:
    const T* tile_;
  };
};

/// The order of the codes in an int4 record. Lanes take its 16-byte packets in turn. A lane's codes are its
/// values of the first step, then of the second, and so on. A word's pair p is in nibbles p and p + 4.
struct CodeOrder {
  static constexpr int kPairsInWord = 4;
  static constexpr int kWordsInPacket = 4;
  static constexpr int kPairsInStep = Lanes::kValues / 2;
  static constexpr int kStepsInPacket = kPairsInWord * kWordsInPacket / kPairsInStep;

  /// The output and the input, within the record, of one nibble.
  static constexpr Coordinate locate(int word, int nibble) {
    const int packet = word / kWordsInPacket;
    const int lane = packet % kLanes;
    const int pair = word % kWordsInPacket * kPairsInWord + nibble % kPairsInWord;
    const int step = packet / kLanes * kStepsInPacket + pair / kPairsInStep;
    const int value = pair % kPairsInStep * 2 + nibble / kPairsInWord;
    return {Lanes::row(lane, Lanes::row_slot(value)), step * kTile + Lanes::column(lane, value)};
  }
};

template <class T>
struct Int4Format {
  using Value = T;
  static constexpr Format kFormat = Format::int4;
  static constexpr int kDepth = depth_of(kFormat);

  class Stream {
   public:
    Stream() = default;
    TERCEL_DEVICE Stream(const PackedWeight& weight, int strip, int chunk)
        : from_(weight.data + (int64_t{strip} * weight.chunks + chunk) * weight.record_bytes() + mine()) {}

    TERCEL_DEVICE void fetch(const PackedWeight& weight, std::byte* record) {
      constexpr int kCodes = PackedWeight::kCodeBytes;
      TERCEL_UNROLL
      for (int i = 0; i < kCodes; i += kLanes * 16) stream_async(record + mine() + i, from_ + i);
      if (kCodes + mine() < weight.record_bytes()) stream_async(record + mine() + kCodes, from_ + kCodes);
      from_ += weight.record_bytes();
    }

   private:
    TERCEL_DEVICE static int mine() { return lane_index() * 16; }

    const std::byte* from_;
  };

  class Reader {
   public:
    Reader() = default;
    TERCEL_DEVICE Reader(const PackedWeight& weight, const std::byte* record)
        : record_(record), groups_(weight.groups), has_zeros_(weight.has_zeros) {}

    TERCEL_DEVICE Operand<T> step(int step) {
      constexpr int kSteps = kDepth / kTile;
      if (step % CodeOrder::kStepsInPacket == 0) {
        const int packet = step / CodeOrder::kStepsInPacket * kLanes + lane_index();
        codes_ = reinterpret_cast<const Packet<uint32_t>*>(record_)[packet];
      }
      if (step == 0 || (step % 2 == 0 && step * groups_ % kSteps == 0)) start_group(step * groups_ / kSteps);

      Operand<T> weights;
      TERCEL_UNROLL
      for (int i = 0; i < CodeOrder::kPairsInStep; ++i) {
        const int pair = step % CodeOrder::kStepsInPacket * CodeOrder::kPairsInStep + i;
        const int slot = Lanes::row_slot(2 * i);
        const uint32_t word = codes_.at[pair / CodeOrder::kPairsInWord];
        weights.pairs[i] =
            multiply_pairs<T>(centre(word, pair % CodeOrder::kPairsInWord, zeros_[slot]), scales_[slot]);
      }
      return weights;
    }

   private:
    static constexpr bool kIsFloat16 = std::is_same_v<T, Float16>;
    static constexpr uint32_t kBoth = 0x00010001;

    TERCEL_DEVICE void start_group(int group) {
      const auto* scales =
          reinterpret_cast<const uint16_t*>(record_ + PackedWeight::kCodeBytes) + group * kTile;
      TERCEL_UNROLL
      for (int slot = 0; slot < Lanes::kRows; ++slot) {
        const int row = Lanes::row(lane_index(), slot);
        scales_[slot] = scales[row] * kBoth;
        zeros_[slot] = (has_zeros_ ? scales[groups_ * kTile + row] : 8) * kBoth;
      }
    }

    /// code - zero for a pair, exactly, with no conversion. Set into the mantissa of 1024 (of 128 for
    /// bfloat16), a small integer adds itself to it. Float16 has room for a second nibble, which counts 16
    /// times as much.
    TERCEL_DEVICE static uint32_t centre(uint32_t word, int pair, uint32_t zeros) {
      constexpr uint32_t kBase = (kIsFloat16 ? 0x6400 : 0x4300) * kBoth;
      constexpr uint32_t kNegative = 0x8000 * kBoth;
      if (kIsFloat16 && pair % 2 == 1) {
        constexpr uint32_t kSixteenth = 0x2c00 * kBoth;
        constexpr uint32_t kSixtyFour = 0x5400 * kBoth;
        const uint32_t codes = mask_and_set(word >> 4 * (pair - 1), 0xf0 * kBoth, kBase);
        return multiply_add_pairs<T>(codes, kSixteenth, kNegative + kSixtyFour + zeros * 16);
      }
      constexpr uint32_t kOne = (kIsFloat16 ? 0x3c00 : 0x3f80) * kBoth;
      return multiply_add_pairs<T>(mask_and_set(word >> 4 * pair, 0xf * kBoth, kBase), kOne,
                                   kNegative + kBase + zeros);
    }

    const std::byte* record_;
    int groups_;
    bool has_zeros_;
    Packet<uint32_t> codes_{};
    uint32_t scales_[Lanes::kRows] = {};
    uint32_t zeros_[Lanes::kRows] = {};  ///< integers, as they are in the record
  };
};

/// Calls `f` with a value of the weight's format.
template <class F>
void with_format(const PackedWeight& weight, const F& f) {
  with_half_type(weight.dtype, [&](auto value) {
    using T = decltype(value);
    weight.format == Format::int4 ? f(Int4Format<T>{}) : f(DenseFormat<T>{});
  });
}

}  // namespace tercel::gpu
