#include "provider.h"

#include <algorithm>

#include "operator.h"

namespace tercel::onnx {
namespace {

/// On the CPU, ONNX Runtime does the rest of a layer itself.
const std::vector<Definition>& definitions(bool is_for_host) {
  static constexpr auto kJoin = [](std::initializer_list<std::vector<Definition>> lists) {
    std::vector<Definition> all;
    for (const auto& list : lists) all.insert(all.end(), list.begin(), list.end());
    return all;
  };
  static const auto kForHost = kJoin({group_query_attention(), matmul_nbits(), multi_head_attentions(),
                                      packed_operators(), rotary_embeddings(), standard_attention()});
  static const auto kForGpu = kJoin({kForHost, copies(), dense_products(), element_wise_operators(),
                                     embeddings(), norms(), shape_operators()});
  return is_for_host ? kForHost : kForGpu;
}

class Kernel : public OrtKernelImpl {
 public:
  Kernel(const Definition& definition, const Setup& setup)
      : OrtKernelImpl{kApiVersion},
        definition_(definition),
        device_(setup.device()),
        operator_(definition.create(setup)) {
    Compute = [](OrtKernelImpl* self, OrtKernelContext* context) noexcept {
      return guarded([&] {
        static_cast<Kernel*>(self)->check_places(Ort::KernelContext(context));
        Call call(context, static_cast<Kernel*>(self)->device_);
        static_cast<Kernel*>(self)->operator_->run(call);
      });
    };
    PrePackWeight = [](OrtKernelImpl* self, const OrtValue*, int index, OrtAllocator*,
                       OrtSharedPrePackedWeightCache* shared, bool* is_packed) noexcept -> OrtStatus* {
      // Where sessions share weights, ONNX Runtime would want ours for its cache.
      *is_packed =
          !shared && std::ranges::count(static_cast<Kernel*>(self)->definition_.packed_inputs, index) > 0;
      return nullptr;
    };
    Release = [](OrtKernelImpl* self) noexcept { delete static_cast<Kernel*>(self); };
  }

 private:
  /// A pointer to the wrong memory would be a fault, after which a GPU is of no more use to the process.
  void check_places(Ort::KernelContext context) const {
    if (device_.is_host()) return;
    for (size_t i = 0; i < context.GetInputCount(); ++i) {
      if (std::ranges::count(definition_.packed_inputs, i) > 0) continue;
      const Ort::ConstValue input = context.GetInput(i);
      if (!input || input.GetTensorSizeInBytes() == 0) continue;
      const bool is_on_host = input.GetTensorMemoryInfo().GetDeviceType() == OrtMemoryInfoDeviceType_CPU;
      require(is_on_host == (std::ranges::count(definition_.host_inputs, i) > 0),
              "input {} is in the {}'s memory", i, is_on_host ? "host" : "device");
    }
  }

  const Definition& definition_;
  Device& device_;
  std::unique_ptr<Operator> operator_;
};

bool is_ours(const Definition& definition, Ort::ConstNode node, bool is_for_host) {
  const int version = node.GetSinceVersion();
  if (node.GetOperatorType() != definition.name || node.GetDomain() != definition.domain ||
      version < definition.versions.first || version > definition.versions.second)
    return false;
  const Node facts(node, is_for_host);
  for (size_t i = definition.inputs; i < node.GetInputs().size(); ++i) {
    if (facts.has_input(i)) return false;
  }
  for (size_t i = definition.outputs; i < node.GetOutputs().size(); ++i) {
    if (facts.has_output(i)) return false;
  }
  const auto is_known = [&](const Ort::ConstOpAttr& attribute) {
    return std::ranges::count(definition.attributes, attribute.GetName()) > 0;
  };
  return std::ranges::all_of(node.GetAttributes(), is_known) &&
         std::ranges::all_of(definition.packed_inputs,
                             [&](size_t index) { return facts.is_constant(index); }) &&
         definition.accepts(facts);
}

}  // namespace

Provider::Provider(std::string name, Device& device)
    : OrtEp{kApiVersion}, name_(std::move(name)), device_(device) {
  GetName = [](const OrtEp* self) noexcept { return static_cast<const Provider*>(self)->name_.c_str(); };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    return guarded([&] { static_cast<Provider*>(self)->claim_nodes(Ort::ConstGraph(graph), support); });
  };
  GetKernelRegistry = [](OrtEp* self, const OrtKernelRegistry** registry) noexcept -> OrtStatus* {
    *registry = static_cast<Provider*>(self)->registry_;
    return nullptr;
  };
  OnRunEnd = [](OrtEp* self, const OrtRunOptions*, bool waits) noexcept {
    return guarded([&] {
      if (waits) static_cast<Provider*>(self)->device_.stream().synchronize();
    });
  };

  const auto create_kernel = [](void* definition, const OrtKernelInfo* info,
                                OrtKernelImpl** kernel) noexcept {
    return guarded([&] {
      Device& device = static_cast<const Provider*>(Ort::ConstKernelInfo(info).GetEp())->device_;
      const auto lock = device.lock();
      *kernel = std::make_unique<Kernel>(*static_cast<const Definition*>(definition), Setup(info, device))
                    .release();
    });
  };
  for (const Definition& definition : definitions(device.is_host())) {
    Ort::KernelDefBuilder builder;
    builder.SetOperatorType(definition.name)
        .SetDomain(definition.domain)
        .SetSinceVersion(definition.versions.first, definition.versions.second)
        .SetExecutionProvider(name_.c_str());
    for (const auto* inputs : {&definition.host_inputs, &definition.packed_inputs}) {
      for (const size_t index : *inputs) builder.SetInputMemType(index, OrtMemTypeCPUInput);
    }
    for (const size_t index : definition.host_outputs) builder.SetOutputMemType(index, OrtMemTypeCPUOutput);
    if (definition.is_view) builder.AddInputOutputAlias(0, 0);
    Ort::ThrowOnError(
        registry_.AddKernel(builder.Build(), create_kernel, const_cast<Definition*>(&definition)));
  }
}

void Provider::claim_nodes(Ort::ConstGraph graph, OrtEpGraphSupportInfo* support) const {
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    if (std::ranges::any_of(definitions(device_.is_host()),
                            [&](const Definition& each) { return is_ours(each, node, device_.is_host()); }))
      Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddSingleNode(support, node));
  }
}

}  // namespace tercel::onnx
