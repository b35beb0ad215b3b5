// How the products fetch a weight's records and turn them into operands. The weight is always X: its
// outputs are the rows of a tile. Each format has
//   Stream(weight, strip, chunk)   whose `fetch_if` has a warp start `kCopies` of the next record, and
//   Reader(weight, record)         whose `step(s)` is the s-th 16 of the record's inputs.
// A *span* is the steps that share their scales and zeros. Every kernel multiplies by the same 16-bit values.
#pragma once

#include <type_traits>

#include "backends/gpu/kernels/expansions.h"

namespace tercel::gpu {

template <class T>
struct DenseFormat {
  using Value = T;
  static constexpr Format kFormat = Format::dense;
  static constexpr int kDepth = depth_of(kFormat);
  static constexpr int kStride = shared_stride(kDepth, kFamily);
  static constexpr int kCopies = kTile * kDepth / kVector / kLanes;

  class Stream {
   public:
    Stream() = default;
    TERCEL_DEVICE Stream(const PackedWeight& weight, int strip, int chunk)
        : from_(reinterpret_cast<const T*>(weight.data) +
                (int64_t{strip} * kTile + row()) * weight.padded_inputs() + chunk * kDepth + column()) {}

    template <class Mine>
    TERCEL_DEVICE void fetch_if(bool wanted, Mine& copies, int first_copy, const PackedWeight& weight,
                                std::byte* record) {
      const int stride = weight.padded_inputs();
      TERCEL_UNROLL
      for (int i = 0; i < kCopies; ++i) {
        const int down = i * kLanes / kVectors;
        copies.stream_if(wanted, first_copy + i,
                         reinterpret_cast<T*>(record) + shared_offset(row() + down, column(), kStride),
                         from_ + down * stride);
      }
      from_ += kDepth;
    }

   private:
    static constexpr int kVectors = kDepth / kVector;
    TERCEL_DEVICE static int row() { return lane_index() / kVectors; }
    TERCEL_DEVICE static int column() { return lane_index() % kVectors * kVector; }

    const T* from_;
  };

  class Reader {
   public:
    static constexpr bool kHoldsRecord = false;

    Reader() = default;
    TERCEL_DEVICE Reader(const PackedWeight&, const std::byte* record)
        : tile_(reinterpret_cast<const T*>(record)) {}

    TERCEL_DEVICE Operand<T> step(int step) const { return load_x(tile_, kStride, step * kTile); }

   private:
    const T* tile_;
  };

  template <class F>
  TERCEL_DEVICE static void with_reader(const PackedWeight&, const F& f) {
    f(Reader{});
  }
};

/// The order of the codes in a record. Lanes take its 16-byte packets in turn. A lane's codes are its values
/// of the first step, then of the second, and so on. A word's pair p is the p-th code of each of its halves.
template <Format kFormat>
struct CodeOrder {
  static constexpr int kBits = kFormat == Format::nibbles ? 4 : 8;
  static constexpr int kPairsInWord = 16 / kBits;
  static constexpr int kWordsInPacket = 4;
  static constexpr int kPairsInStep = Lanes::kValues / 2;
  static constexpr int kStepsInPacket = kPairsInWord * kWordsInPacket / kPairsInStep;

  /// Where an output's scale is among its group's, and its zero likewise. A lane's are side by side.
  static constexpr int entry_of(int output) {
    constexpr int kApart = kTile / Lanes::kRows;
    return output % kApart * Lanes::kRows + output / kApart;
  }

  /// The output and the input, within the record, of one of a word's codes.
  static constexpr Coordinate locate(int word, int code) {
    const int packet = word / kWordsInPacket;
    const int lane = packet % kLanes;
    const int pair = word % kWordsInPacket * kPairsInWord + code % kPairsInWord;
    const int step = packet / kLanes * kStepsInPacket + pair / kPairsInStep;
    const int value = pair % kPairsInStep * 2 + code / kPairsInWord;
    return {Lanes::row(lane, Lanes::row_slot(value)), Lanes::depth(step, lane, value)};
  }
};

template <class T, Format kWidth>
struct QuantizedFormat {
  using Value = T;
  using Order = CodeOrder<kWidth>;
  static constexpr Format kFormat = kWidth;
  static constexpr int kDepth = depth_of(kFormat);
  static constexpr int kCopies = PackedWeight::kCodeBytes / (kLanes * 16) + 1;  // the last is of the scales

  class Stream {
   public:
    Stream() = default;
    TERCEL_DEVICE Stream(const PackedWeight& weight, int strip, int chunk)
        : from_(weight.data + (int64_t{strip} * weight.chunks + chunk) * weight.record_bytes + mine()) {}

    template <class Mine>
    TERCEL_DEVICE void fetch_if(bool wanted, Mine& copies, int first_copy, const PackedWeight& weight,
                                std::byte* record) {
      TERCEL_UNROLL
      for (int i = 0; i < kCopies; ++i) {
        const int offset = i * kLanes * 16;
        const bool exists = i + 1 < kCopies || offset + mine() < weight.record_bytes;
        copies.stream_if(wanted && exists, first_copy + i, record + mine() + offset, from_ + offset);
      }
      from_ += weight.record_bytes;
    }

   private:
    TERCEL_DEVICE static int mine() { return lane_index() * 16; }

    const std::byte* from_;
  };

  /// Holds a lane's share of a record in registers.
  template <class Expansion>
  class Reader {
   public:
    static constexpr bool kHoldsRecord = true;

    Reader() = default;
    TERCEL_DEVICE Reader(const PackedWeight& weight, const std::byte* record) {
      TERCEL_UNROLL
      for (int i = 0; i < kPackets; ++i)
        codes_[i] = read_shared<Packet<uint32_t>>(record + (i * kLanes + lane_index()) * sizeof codes_[i]);
      const int groups = kSpans == 1 ? 1 : weight.groups;
      const T* mine = reinterpret_cast<const T*>(record + PackedWeight::kCodeBytes) +
                      Order::entry_of(Lanes::row(lane_index(), 0));
      TERCEL_UNROLL
      for (int span = 0; span < kSpans; ++span) {
        // On CDNA a step's inputs come from two tiles, so the lane decides which group of 16 it is in.
        const int place = Expansion::kSpan == 1 ? Lanes::depth(span, lane_index(), 0) / kTile : span;
        const T* scales = mine + place * groups / kSpans * kTile;
        scales_[span] = read_shared<Entries>(scales);
        zeros_[span] = static_cast<Entries>(Expansion::kUsualZero * kBothHalves);
        if (Expansion::kZeros == Zeros::always || (Expansion::kZeros == Zeros::perhaps && weight.has_zeros))
          zeros_[span] = read_shared<Entries>(scales + groups * kTile);
      }
    }

    TERCEL_DEVICE Operand<T> step(int step) const {
      Operand<T> weights;
      TERCEL_UNROLL
      for (int i = 0; i < Order::kPairsInStep; ++i) {
        const int pair = step % Order::kStepsInPacket * Order::kPairsInStep + i;
        const uint32_t word = codes_[step / Order::kStepsInPacket].at[pair / Order::kPairsInWord];
        const int span = step / Expansion::kSpan;
        const int slot = Lanes::row_slot(2 * i);
        weights.pairs[i] =
            Expansion::expand(word, pair % Order::kPairsInWord, spread_half<T>(scales_[span], slot),
                              spread_half<T>(zeros_[span], slot));
      }
      return weights;
    }

   private:
    /// A value for each of a lane's rows.
    using Entries = std::conditional_t<Lanes::kRows == 2, uint32_t, uint16_t>;
    static constexpr int kPackets = kDepth / kTile / Order::kStepsInPacket;
    static constexpr int kSpans = kDepth / kTile / Expansion::kSpan;

    Packet<uint32_t> codes_[kPackets];
    Entries scales_[kSpans];
    Entries zeros_[kSpans];
  };

  /// Calls `f` with a value of the quickest reader that suits the weight.
  template <class F>
  TERCEL_DEVICE static void with_reader(const PackedWeight& weight, const F& f) {
    if (!is_integer(weight.code_type)) return f(Reader<SmallFloat<T, Order::kBits>>{});
    if constexpr (kFormat == Format::bytes) {
      f(Reader<SubnormalInt8<T>>{});
    } else if (kFamily == Family::nvidia ? !weight.expands_by_fma : weight.groups > 1) {
      f(Reader<OffsetInt4<T, 2, Zeros::perhaps>>{});
    } else {
      weight.has_zeros ? f(Reader<OneGroup<Zeros::always>>{}) : f(Reader<OneGroup<Zeros::never>>{});
    }
  }

 private:
  template <Zeros kZeros>
  using OneGroup = std::conditional_t<kFamily == Family::nvidia, SubnormalInt4<T, kZeros>,
                                      OffsetInt4<T, kDepth / kTile, kZeros>>;
};

/// Calls `f` with a value of the weight's format.
template <class F>
void with_format(const PackedWeight& weight, const F& f) {
  with_half_type(weight.dtype, [&](auto value) {
    using T = decltype(value);
    if (weight.format == Format::dense) return f(DenseFormat<T>{});
    weight.format == Format::nibbles ? f(QuantizedFormat<T, Format::nibbles>{})
                                     : f(QuantizedFormat<T, Format::bytes>{});
  });
}

}  // namespace tercel::gpu
