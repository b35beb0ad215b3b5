// How the products fetch a weight's records and turn them into operands. The weight is always X: its
// outputs are the rows of a tile. Each format has
//   Stream(weight, strip, chunk)   whose `fetch_if` has a warp start `kCopies` of the next record, and
//   Reader(weight, record)         whose `step(s)`, for each s in turn, is the record's next 16 inputs.
// A *span* is the steps that share their scales and zeros. With few sums, it is cheaper to multiply by each
// `raw` step, and then to `correct` the span's sums.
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
                (int64_t{strip} * kTile + row()) * weight.padded_inputs() + chunk * kDepth + column()),
          chunk_(chunk) {}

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
    static constexpr int kSpan = kDepth / kTile;

    Reader() = default;
    TERCEL_DEVICE Reader(const PackedWeight&, const std::byte* record)
        : tile_(reinterpret_cast<const T*>(record)) {}

    TERCEL_DEVICE Operand<T> step(int step) const { return load_x(tile_, kStride, step * kTile); }
    TERCEL_DEVICE Operand<T> raw(int index) const { return step(index); }
    TERCEL_DEVICE static float correct(int /*slot*/, float sum, float /*inputs*/, float total) {
      return total + sum;
    }
    static constexpr float unit(int /*slot*/) { return 1; }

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
      skip(weight, 1);
    }

    TERCEL_DEVICE void skip(const PackedWeight& weight, int records) {
      from_ += records * weight.record_bytes;
    }

   private:
    TERCEL_DEVICE static int mine() { return lane_index() * 16; }

    const std::byte* from_;
  };

  /// With spans of two steps, it reads any record.
  template <int kSteps, bool kMayHaveZeros = true>
  class Reader {
   public:
    static constexpr int kSpan = kSteps;

    Reader() = default;
    TERCEL_DEVICE Reader(const PackedWeight& weight, const std::byte* record)
        : record_(record),
          groups_(kSpan * kTile == kDepth ? 1 : weight.groups),
          has_zeros_(kMayHaveZeros && weight.has_zeros) {}

    TERCEL_DEVICE Operand<T> step(int step) {
      // Set into the lowest bits of 128 in bfloat16, or of 1024 in float16, a nibble adds itself. So does the
      // next nibble up in float16's 64, which saves every other pair a shift.
      return expand(step, [&](uint32_t word, int pair) {
        const int slot = Lanes::row_slot(2 * pair);
        const int place = kIsFloat16 ? pair % 2 * 4 : 0;
        const uint32_t base = (place == 0 ? kBase : 0x5400) * kBoth;
        const uint32_t codes = mask_and_set(word >> (4 * pair - place), 0xf * kBoth << place, base);
        const uint32_t zero = add_pairs<T>(base, zeros_.at[slot].bits * kBoth);
        return multiply_pairs<T>(subtract_pairs<T>(codes, zero), scales_.at[slot].bits * kBoth);
      });
    }

    /// (code + kOffset) * unit(slot)
    TERCEL_DEVICE Operand<T> raw(int step) {
      return expand(step, [&](uint32_t word, int pair) {
        if (kIsSubnormal) return word >> pair / 2 * 8 & 0xf * kBoth << pair % 2 * 4;
        return mask_and_set(word >> 4 * pair, 0xf * kBoth, kBase * kBoth);
      });
    }

    /// Adds a span's result to a total, in units. It needs the sum of the span's inputs too.
    TERCEL_DEVICE float correct(int slot, float sum, float inputs, float total) const {
      const float zero = fmaf(kMayHaveZeros ? to_float(zeros_.at[slot]) : 8, unit(slot), kOffset);
      return fmaf(to_float(scales_.at[slot]), fmaf(-zero, inputs, sum), total);
    }
    static constexpr float unit(int slot) { return !kIsSubnormal ? 1 : slot == 0 ? 0x1p-24F : 0x1p-20F; }

   private:
    using Entries = Packet<T, Lanes::kRows>;
    static constexpr uint32_t kBoth = 0x00010001;
    static constexpr bool kIsFloat16 = std::is_same_v<T, Float16>;
    static constexpr uint32_t kBase = kIsFloat16 ? 0x6400 : 0x4300;
    static constexpr uint16_t kEight = kIsFloat16 ? 0x4800 : 0x4100;

    /// A nibble by itself is a subnormal float16. Not all matrix instructions take those.
    static constexpr bool kIsSubnormal = kIsFloat16 && Lanes::kTakesSubnormals;
    static constexpr float kOffset = kIsSubnormal ? 0 : kIsFloat16 ? 1024 : 128;

    /// Of `convert(word, pair)` for each of a step's pairs.
    template <class Convert>
    TERCEL_DEVICE Operand<T> expand(int step, const Convert& convert) {
      if (step % CodeOrder::kStepsInPacket == 0) {
        const int packet = step / CodeOrder::kStepsInPacket * kLanes + lane_index();
        codes_ = read_shared<Packet<uint32_t>>(record_ + packet * sizeof codes_);
      }
      if (step % kSpan == 0) start_group(step * groups_ / (kDepth / kTile));

      Operand<T> weights;
      TERCEL_UNROLL
      for (int i = 0; i < CodeOrder::kPairsInStep; ++i) {
        const int pair = step % CodeOrder::kStepsInPacket * CodeOrder::kPairsInStep + i;
        weights.pairs[i] = convert(codes_.at[pair / CodeOrder::kPairsInWord], pair % CodeOrder::kPairsInWord);
      }
      return weights;
    }

    TERCEL_DEVICE void start_group(int group) {
      const T* mine = reinterpret_cast<const T*>(record_ + PackedWeight::kCodeBytes) + group * kTile +
                      CodeOrder::entry_of(Lanes::row(lane_index(), 0));
      scales_ = read_shared<Entries>(mine);
      TERCEL_UNROLL
      for (T& zero : zeros_.at) zero.bits = kEight;
      if (has_zeros_) zeros_ = read_shared<Entries>(mine + groups_ * kTile);
    }

    const std::byte* record_;
    int groups_;
    bool has_zeros_;
    Packet<uint32_t> codes_{};
    Entries scales_{};
    Entries zeros_{};
  };

  /// Calls `f` with a value of the quickest reader that suits the weight.
  template <class F>
  TERCEL_DEVICE static void with_reader(const PackedWeight& weight, const F& f) {
    if (weight.groups > 1) return f(Reader<2>{});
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
