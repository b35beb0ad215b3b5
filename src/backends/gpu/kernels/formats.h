// How the products fetch a weight's records and turn them into operands. The weight is always X: its
// outputs are the rows of a tile. Each format has
//   Stream(weight, strip, chunk)   whose `fetch_if` has a warp start `kCopies` of the next record, and
//   Reader(weight, record)         whose `step(s)` is the s-th 16 of the record's inputs.
// A *span* is the steps that share their scales and zeros. Every kernel multiplies by the same 16-bit values.
#pragma once

#include <type_traits>

#include "backends/gpu/kernels/collectives.h"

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

/// The order of the codes in an int4 record. Lanes take its 16-byte packets in turn. A lane's codes are its
/// values of the first step, then of the second, and so on. A word's pair p is in nibbles p and p + 4.
struct CodeOrder {
  static constexpr int kPairsInWord = 4;
  static constexpr int kWordsInPacket = 4;
  static constexpr int kPairsInStep = Lanes::kValues / 2;
  static constexpr int kStepsInPacket = kPairsInWord * kWordsInPacket / kPairsInStep;

  /// Where an output's scale is among its group's, and its zero likewise. A lane's are side by side.
  static constexpr int entry_of(int output) {
    constexpr int kApart = kTile / Lanes::kRows;
    return output % kApart * Lanes::kRows + output / kApart;
  }

  /// The output and the input, within the record, of one nibble.
  static constexpr Coordinate locate(int word, int nibble) {
    const int packet = word / kWordsInPacket;
    const int lane = packet % kLanes;
    const int pair = word % kWordsInPacket * kPairsInWord + nibble % kPairsInWord;
    const int step = packet / kLanes * kStepsInPacket + pair / kPairsInStep;
    const int value = pair % kPairsInStep * 2 + nibble / kPairsInWord;
    return {Lanes::row(lane, Lanes::row_slot(value)), Lanes::depth(step, lane, value)};
  }
};

/// On NVIDIA, 16-bit arithmetic competes with the tensor cores, so a pair of codes expands in a single FMA
/// where it can. A nibble by itself is a subnormal number. Its zero is a power of two, so zero * scale is
/// exact, and code * scale - zero * scale is rounded only once. The stored scale makes up for the subnormals'
/// tiny step.
struct SubnormalCodes {
  /// The lowest bit of the nibbles of a lane's row. Leaving every other nibble where it is saves a shift, but
  /// bfloat16 has no room there for a code plus an offset.
  static constexpr int place_of(int slot, DType dtype, bool has_zeros) {
    return dtype == DType::bfloat16 && has_zeros ? 0 : 4 * slot;
  }

  /// What the scales of a lane's row are multiplied by. The first factor is the reciprocal of the step.
  static constexpr double gain_of(int slot, const PackedWeight& weight) {
    return (weight.dtype == DType::float16 ? 0x1p24 : 0x1p133) / weight.unit /
           (1 << place_of(slot, weight.dtype, weight.has_zeros));
  }
};

template <class T>
struct Int4Format {
  using Value = T;
  static constexpr Format kFormat = Format::int4;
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

  /// Holds a lane's share of a record in registers. With spans of two steps, it reads any record of a weight
  /// that does not expand by FMA.
  template <int kSpan, bool kMayHaveZeros = true>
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
                      CodeOrder::entry_of(Lanes::row(lane_index(), 0));
      TERCEL_UNROLL
      for (int span = 0; span < kSpans; ++span) {
        const T* scales = mine + span * groups / kSpans * kTile;
        scales_[span] = read_shared<Entries>(scales);
        zeros_[span] = static_cast<Entries>(kEight * kBoth);
        if (kMayHaveZeros && (kSpans == 1 || weight.has_zeros))
          zeros_[span] = read_shared<Entries>(scales + groups * kTile);
      }
    }

    TERCEL_DEVICE Operand<T> step(int step) const {
      Operand<T> weights;
      TERCEL_UNROLL
      for (int i = 0; i < CodeOrder::kPairsInStep; ++i) {
        const int pair = step % CodeOrder::kStepsInPacket * CodeOrder::kPairsInStep + i;
        const uint32_t word = codes_[step / CodeOrder::kStepsInPacket].at[pair / CodeOrder::kPairsInWord];
        weights.pairs[i] = expand(word, pair % CodeOrder::kPairsInWord, step / kSpan);
      }
      return weights;
    }

   private:
    using Entries =
        std::conditional_t<Lanes::kRows == 2, uint32_t, uint16_t>;  ///< a value for each of a lane's rows
    static constexpr int kPackets = kDepth / kTile / CodeOrder::kStepsInPacket;
    static constexpr int kSpans = kDepth / kTile / kSpan;
    static constexpr uint32_t kBoth = 0x00010001;
    static constexpr bool kIsFloat16 = std::is_same_v<T, Float16>;
    static constexpr uint32_t kBase = kIsFloat16 ? 0x6400 : 0x4300;
    static constexpr uint32_t kEight = kIsFloat16 ? 0x4800 : 0x4100;

    TERCEL_DEVICE uint32_t expand(uint32_t word, int pair, int span) const {
      const int slot = Lanes::row_slot(2 * pair);
      const uint32_t scale = spread_half<T>(scales_[span], slot);
      const uint32_t zero = spread_half<T>(zeros_[span], slot);
      if constexpr (kSpans == 1 && kFamily == Family::nvidia) {
        const int place = SubnormalCodes::place_of(slot, dtype_of<T>(), kMayHaveZeros);
        // Adding 16 - zero, as integers, makes 16 the zero of every group.
        const uint32_t shift =
            kMayHaveZeros ? subtract_pairs<T>((kBase + 16) * kBoth, zero) & 0x1f * kBoth : 0;
        const uint32_t codes = (word >> (4 * pair - place) & 0xf * kBoth << place) + (shift << place);
        const uint32_t minus_zero = (0x8000 | (kMayHaveZeros ? 16 : 8) << place) * kBoth;
        return multiply_add_pairs<T>(codes, scale, multiply_pairs<T>(minus_zero, scale));
      } else {
        // Set into the lowest bits of 128 in bfloat16, or of 1024 in float16, a nibble adds itself. So does
        // the next nibble up in float16's 64, which saves every other pair a shift.
        const int place = kIsFloat16 ? pair % 2 * 4 : 0;
        const uint32_t base = (place == 0 ? kBase : 0x5400) * kBoth;
        const uint32_t codes = mask_and_set(word >> (4 * pair - place), 0xf * kBoth << place, base);
        return multiply_pairs<T>(subtract_pairs<T>(codes, add_pairs<T>(base, zero)), scale);
      }
    }

    Packet<uint32_t> codes_[kPackets];
    Entries scales_[kSpans];
    Entries zeros_[kSpans];
  };

  /// Calls `f` with a value of the quickest reader that suits the weight.
  template <class F>
  TERCEL_DEVICE static void with_reader(const PackedWeight& weight, const F& f) {
    if (kFamily == Family::nvidia ? !weight.expands_by_fma : weight.groups > 1) return f(Reader<2>{});
    weight.has_zeros ? f(Reader<kDepth / kTile>{}) : f(Reader<kDepth / kTile, false>{});
  }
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
