#include "cache/prefix_tree.h"

namespace tercel {

Prefix& PrefixTree::extend(Node* previous, const std::string& salt, std::span<const int32_t> tokens) {
  const auto [entry, is_new] = nodes_.try_emplace(
      Key{previous ? previous->id_ : 0, previous ? "" : salt, {tokens.begin(), tokens.end()}});
  Node& node = entry->second;
  if (is_new) {
    node.blocks.assign(groups_, kNoBlock);
    node.key_ = &entry->first;
    node.previous_ = previous;
    node.id_ = ++last_id_;
    if (previous) hold(*previous);
  }
  hold(node);
  return node;
}

void PrefixTree::release(Node& node) {
  for (Node* next = &node; next && --next->holders_ == 0;) {
    const auto entry = nodes_.find(*next->key_);
    next = next->previous_;
    nodes_.erase(entry);
  }
}

}  // namespace tercel
