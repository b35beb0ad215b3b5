// Where AMD's matrix instructions keep D = A B + C, as its tables have it. Only the emulator and the tests
// read these. They share nothing with lane_maps.h, so a fault there cannot agree with itself.
#pragma once

#include "backends/gpu/arch/lane_maps.h"

namespace tercel::gpu {

/// Each gives the row and column of an element of a lane's vector. B is laid out as A is, transposed.
template <class Lanes>
struct Instruction;

template <>
struct Instruction<CdnaLanes> {
  static constexpr Coordinate a(int lane, int element) { return {lane % 16, 4 * (lane / 16) + element}; }
  static constexpr Coordinate d(int lane, int element) { return {4 * (lane / 16) + element, lane % 16}; }
};

template <>
struct Instruction<Rdna3Lanes> {
  static constexpr Coordinate a(int lane, int element) { return {lane % 16, element}; }
  static constexpr Coordinate d(int lane, int element) { return {2 * element + lane / 16, lane % 16}; }
};

template <>
struct Instruction<Rdna4Lanes> {
  static constexpr Coordinate a(int lane, int element) {
    return {lane % 16, 8 * (element / 4) + 4 * (lane / 16) + element % 4};
  }
  static constexpr Coordinate d(int lane, int element) { return {8 * (lane / 16) + element, lane % 16}; }
};

}  // namespace tercel::gpu
