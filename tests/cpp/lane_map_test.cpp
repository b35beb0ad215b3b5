#include "backends/gpu/arch/lane_maps.h"

#include <array>
#include <cstdio>

#include "support/files.h"

namespace tercel::testing {
namespace {

// X is the instruction's B and Y is its A, so AMD's tables show X and Z transposed.
TEST(LaneMapTest, CdnaIsAsAmdPublishesIt) {
  using Lanes = gpu::CdnaLanes;
  const std::string table = "amd-matrix-layouts/cdna_mfma_f32_16x16x16.csv";
  TERCEL_NEEDS_GOLDEN(table);
  std::ifstream lines(golden(table));
  int entries = 0;
  for (std::string line; std::getline(lines, line);) {
    char matrix = 0;
    int lane = 0;
    int value = 0;
    std::array<int, 2> place{};
    if (std::sscanf(line.c_str(), "%c,%d,%d,%*d,%*d,%*d,%d,%d", &matrix, &lane, &value, place.data(),
                    &place[1]) != 5)
      continue;
    const std::array in_y{Lanes::y(lane, value).row, Lanes::y(lane, value).column};
    const std::array in_x{Lanes::column(lane, value), Lanes::row(lane, Lanes::row_slot(value))};
    EXPECT_EQ(place, matrix == 'A' ? in_y : in_x) << line;
    ++entries;
  }
  EXPECT_GE(entries, 3 * Lanes::kCount * Lanes::kValues);
}

}  // namespace
}  // namespace tercel::testing
