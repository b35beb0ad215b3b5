// Mistral: Llama with a sliding window, in every layer or, as in Ministral, in those that `layer_types`
// names.
#include "models/families/llama.h"
#include "models/families/table.h"

namespace tercel::families {

void describe_mistral(const Settings& config, Architecture& model) {
  describe_like_llama(config, {.positions = 131072, .kv_heads = 8, .window = read_window(config)}, model);
}

}  // namespace tercel::families
