// What can be known of the AMD kernels without the hardware, beyond the ops' own tests.
#include <dlfcn.h>
#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>

#include "backends/gpu/arch/amd_instructions.h"
#include "backends/gpu/arch/banks.h"
#include "backends/lane_probe.h"
#include "support/device.h"
#include "support/files.h"
#include "support/int4.h"

namespace tercel::testing {
namespace {

using gpu::emulator::Access;
using gpu::emulator::BankCounts;

template <class Lanes>
void expect_as_published(const std::string& table) {
  std::ifstream lines(golden("amd-matrix-layouts/" + table));
  int entries = 0;
  for (std::string line; std::getline(lines, line);) {
    char matrix = 0;
    int lane = 0;
    int element = 0;
    std::pair<int, int> place;
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the count is checked
    if (std::sscanf(line.c_str(), "%c,%d,%d,%*d,%*d,%*d,%d,%d", &matrix, &lane, &element, &place.first,
                    &place.second) != 5)
      continue;
    const auto [row, column] =
        (matrix <= 'B' ? gpu::Instruction<Lanes>::a : gpu::Instruction<Lanes>::d)(lane, element);
    EXPECT_EQ(place, matrix == 'B' ? std::pair(column, row) : std::pair(row, column))
        << table << ": " << line;
    ++entries;
  }
  EXPECT_EQ(entries, 2 * Lanes::kCount * (Lanes::kYValues + Lanes::kValues));
}

TEST(AmdMapTest, TheEmulatorsMapsAreAsAmdPublishesThem) {
  TERCEL_NEEDS_GOLDEN("amd-matrix-layouts");
  expect_as_published<gpu::CdnaLanes>("cdna_mfma_f32_16x16x16.csv");
  expect_as_published<gpu::Rdna3Lanes>("rdna3_wmma_f32_16x16x16_w32.csv");
  expect_as_published<gpu::Rdna4Lanes>("rdna4_wmma_f32_16x16x16_w32.csv");
}

Floats attend(Device& on, int32_t queries, int32_t head_size) {
  constexpr int32_t kKeys = 150;
  const auto heads = [&](int32_t tokens, int32_t count, uint32_t seed) {
    return Heads{on.put(random_floats(tokens * count * head_size, seed), on.dtype()), on.dtype(), 0,
                 count * head_size, head_size};
  };
  const Attention op{.batch = 1,
                     .shape = {4, 1, head_size},
                     .queries = heads(queries, 4, 1),
                     .keys = heads(kKeys, 1, 2),
                     .values = heads(kKeys, 1, 3),
                     .output = heads(queries, 4, 4),
                     .query_extents = {.max_length = queries},
                     .key_extents = {.max_length = kKeys},
                     .scale = 0.1};
  on->attention(on.context(), op);
  return on.fetch(op.output.data, on.dtype());
}

Floats multiply(Device& on, int32_t rows, int64_t group_size) {
  constexpr int64_t kOutputs = 48;
  constexpr int64_t kInputs = 512;
  const Matrix output = on.blank(rows, kOutputs, on.dtype());
  const HostMatrix weight =
      group_size > 0 ? HostMatrix(random_int4(kOutputs, kInputs, group_size, false))
                     : dense_matrix(random_floats(kOutputs * kInputs, 1, 0.05), kInputs, on.dtype());
  on->linear(on.context(), {.input = on.matrix(random_floats(rows * kInputs, 2), kInputs, on.dtype()),
                            .weight = on.pack(weight),
                            .output = output});
  return on.fetch(output);
}

bool is_built(const std::string& name) { return std::ranges::count(device_names(), name) > 0; }

TEST(AmdMapTest, AWrongMapFailsTheProbeAndTheOps) {
  if (!is_built("emulated-cdna")) GTEST_SKIP() << "the emulator is not built";
  Device reference({"reference", DType::float16});
  for (const std::string name : {"emulated-cdna", "emulated-rdna3", "emulated-rdna4"}) {
    if (!is_built(name)) continue;
    Device device({name, DType::float16});
    for (const std::string wrong : {"A", "B", "D", ""}) {
      SCOPED_TRACE(fmt::format("{} {}", name, wrong));
      setenv("TERCEL_EMULATED_WRONG_MAP", wrong.c_str(), 1);
      EXPECT_EQ(dynamic_cast<LaneProbe&>(*device.operator->()).probe_lanes(DType::float16).empty(),
                wrong.empty());
      const double tolerance = tolerance_of(DType::float16);
      EXPECT_EQ(static_cast<bool>(are_close(attend(device, 9, 64), attend(reference, 9, 64), tolerance)),
                wrong.empty());
      EXPECT_EQ(
          static_cast<bool>(are_close(multiply(device, 3, 128), multiply(reference, 3, 128), tolerance)),
          wrong.empty());
    }
  }
}

TEST(AmdBankTest, TheCounterSeesConflicts) {
  const auto reading = [](int16_t bytes, const auto& offset_of) {
    std::vector<Access> lanes(64);
    for (int lane = 0; lane < 64; ++lane) lanes[lane] = {offset_of(lane), bytes, false};
    return gpu::emulator::conflicts_among(lanes);
  };
  EXPECT_EQ(reading(16, [](int lane) { return 16 * lane; }), 0);
  EXPECT_EQ(reading(4, [](int) { return 0; }), 0) << "a broadcast";
  EXPECT_EQ(reading(4, [](int lane) { return 128 * lane; }), 2 * 31);
  EXPECT_EQ(reading(16, [](int lane) { return lane % 16 * 128 + lane / 16 * 16; }), 8 * 3)
      << "a tile with no swizzle";
}

TEST(AmdBankTest, TheInnerLoopsHaveNoneOnGfx942) {
  if (!is_built("emulated-cdna")) GTEST_SKIP() << "the emulator is not built";
  Device device({"emulated-cdna", DType::float16});
  Dl_info module{};
  dladdr(*reinterpret_cast<void**>(device.operator->()), &module);  // of its virtual table
  auto* count = reinterpret_cast<void (*)(BankCounts*)>(
      dlsym(dlopen(module.dli_fname, RTLD_NOW), "tercel_count_bank_conflicts"));
  const auto expect_none = [&](const std::string& name, const auto& work) {
    BankCounts counts;
    count(nullptr);
    work();
    count(&counts);
    EXPECT_GT(counts.instructions, 50) << name;
    EXPECT_EQ(counts.conflicts, 0) << name << ", in " << counts.instructions << " instructions";
  };
  for (const int32_t head_size : {64, 128, 256}) {
    for (const int32_t queries : {1, 40})
      expect_none(fmt::format("{} queries of {}", queries, head_size),
                  [&] { attend(device, queries, head_size); });
  }
  for (const int64_t group_size : {0, 32, 128}) {
    for (const int32_t rows : {1, 2, 5, 16, 70})
      expect_none(fmt::format("{} rows in groups of {}", rows, group_size),
                  [&] { multiply(device, rows, group_size); });
  }
}

}  // namespace
}  // namespace tercel::testing
