#include "core/adapter_ops.h"

#include <vector>

namespace tercel {

void fill_tiles(std::span<const int32_t> adapters, std::span<AdapterTile> tiles) {
  std::vector<AdapterTile*> latest;  // by adapter, after the one for rows without any
  auto next = tiles.begin();
  for (int32_t row = 0; row < std::ssize(adapters); ++row) {
    const size_t slot = adapters[row] - AdapterTile::kNoAdapter;
    latest.resize(std::max(latest.size(), slot + 1));
    AdapterTile*& tile = latest[slot];
    if (!tile || tile->count == AdapterTile::kRows) tile = &(*next++ = {.adapter = adapters[row]});
    tile->rows[tile->count++] = row;
  }
}

}  // namespace tercel
