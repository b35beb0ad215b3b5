// ONNX Runtime puts these between its nodes and ours. Its own MemcpyFromHost leaves the copy on the host.
#include "operator.h"

namespace tercel::onnx {
namespace {

class Copy final : public Operator {
 public:
  explicit Copy(const Setup& /*setup*/) {}

  void run(Call& call) const override {
    const Tensor input = call.input(0, "X");
    const Tensor output = call.output(0, input.shape);
    if (input.bytes == 0) return;
    call.device().stream().copy(output.data, input.data, input.bytes);
    call.device().stream().synchronize();
  }
};

Definition define(const char* name, std::vector<size_t> host_inputs, std::vector<size_t> host_outputs) {
  return {.domain = "",
          .name = name,
          .versions = {1, 1},
          .inputs = 1,
          .outputs = 1,
          .host_inputs = std::move(host_inputs),
          .host_outputs = std::move(host_outputs),
          .accepts = [](const Node&) { return false; },  // they are added once the nodes are shared out
          .create = create<Copy>};
}

}  // namespace

std::vector<Definition> copies() {
  return {define("MemcpyFromHost", {0}, {}), define("MemcpyToHost", {}, {0})};
}

}  // namespace tercel::onnx
