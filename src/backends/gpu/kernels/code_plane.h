// The order of the codes in a record, or of one bit plane of them.
#pragma once

#include "backends/gpu/kernels/collectives.h"

namespace tercel::gpu {

/// Lanes take the plane's packets in turn. A lane's codes are its values of the first step, then of the
/// second, and so on. A word's pair p is the p-th code of each of its halves. An object holds one lane's
/// share.
template <int kCodeBits, int kDepth>
class CodePlane {
 public:
  static constexpr int kBits = kCodeBits;
  static constexpr int kWords = kTile * kDepth * kBits / 32;
  static constexpr int kPairsInWord = 16 / kBits;
  static constexpr int kPairsInStep = Lanes::kValues / 2;

  /// Where one of a lane's pairs is.
  struct Pair {
    uint32_t word;
    int place;
  };

  /// The output and the input, within the record, of one of a word's codes.
  static constexpr Coordinate locate(int word, int code) {
    const int packet = word / kWordsInPacket;
    const int lane = packet % kLanes;
    const int pair = word % kWordsInPacket * kPairsInWord + code % kPairsInWord;
    const int step = packet / kLanes * kStepsInPacket + pair / kPairsInStep;
    const int value = pair % kPairsInStep * 2 + code / kPairsInWord;
    return {Lanes::row(lane, Lanes::row_slot(value)), Lanes::depth(step, lane, value)};
  }

  TERCEL_DEVICE void read(const std::byte* plane) {
    TERCEL_UNROLL
    for (int i = 0; i < kPackets; ++i)
      packets_[i] = read_shared<Codes>(plane + (i * kLanes + lane_index()) * sizeof(Codes));
  }

  TERCEL_DEVICE Pair pair(int step, int index) const {
    const int pair = step % kStepsInPacket * kPairsInStep + index;
    return {packets_[step / kStepsInPacket].at[pair / kPairsInWord], pair % kPairsInWord};
  }

 private:
  static constexpr int kWordsInPacket = std::min(kWords / kLanes, 4);
  static constexpr int kStepsInPacket = kPairsInWord * kWordsInPacket / kPairsInStep;
  static constexpr int kPackets = kDepth / kTile / kStepsInPacket;
  using Codes = Packet<uint32_t, kWordsInPacket>;

  Codes packets_[kPackets];
};

/// Where an output's scale is among its group's, and its other entries likewise. A lane's are side by side.
constexpr int entry_of(int output) {
  constexpr int kApart = kTile / Lanes::kRows;
  return output % kApart * Lanes::kRows + output / kApart;
}

/// A 16-bit entry for each of a lane's rows.
using Entries = std::conditional_t<Lanes::kRows == 2, uint32_t, uint16_t>;

/// Which run of `kSteps` tiles holds this lane's inputs of a span of so many steps. On CDNA a step's inputs
/// come from two tiles, so the lane decides which single tile it is in.
template <int kSteps>
TERCEL_DEVICE int place_of_span(int span) {
  return kSteps == 1 ? Lanes::depth(span, lane_index(), 0) / kTile : span;
}

}  // namespace tercel::gpu
