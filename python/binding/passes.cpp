// An encoder's passes on the caller's stream, so that a benchmark can time them in a graph of its own.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string_view.h>

#include "arguments.h"
#include "forwarding_backend.h"
#include "kernels.h"
#include "models/encoder_model.h"

namespace tercel::python {
namespace {

/// Lets the benchmark's unfused baseline take the place of attention, while every other op stays the same.
class WithOtherAttention final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  /// Optional. Its sequences are all equally long, and a row of `qkv` holds a query, a key and a value.
  std::function<void(const Matrix& qkv, const Matrix& output)> attend;

 private:
  void run(const Context& context, const Attention& op) override {
    if (!attend) return ForwardingBackend::run(context, op);
    const auto rows_of = [&](const Heads& heads) {
      return Matrix{heads.data, heads.dtype, int64_t{op.batch} * op.query_extents.max_length, heads.token,
                    heads.token};
    };
    attend(rows_of(op.queries), rows_of(op.output));
  }
};

class Passes {
 public:
  Passes(Kernels& kernels, const std::filesystem::path& folder, std::string_view dtype, int64_t tokens)
      : kernels_(kernels), backend_(kernels.backend()) {
    const Settings config = Settings::read(folder / "config.json");
    model_ = std::make_unique<EncoderModel>(backend_, Checkpoint(folder, config),
                                            EncoderSpec::read(folder, config),
                                            LoadOptions{parse_dtype(dtype)}, tokens);
  }

  /// The caller vouches for the arrays' values. Returns a DLPack capsule of the model's own memory. Unless it
  /// is None, `attention` queues that op instead, and takes two such capsules.
  nb::object queue(uintptr_t stream, const nb::dict& arrays, Encoding encoding, nb::handle attention) {
    const auto view = [&](const Matrix& m) {
      const int64_t strides[] = {m.stride, 1};
      return kernels_.capsule_of(m.data, {static_cast<size_t>(m.rows), static_cast<size_t>(m.columns)},
                                 strides, name_of(m.dtype), nb::find(this));
    };
    backend_.attend = nullptr;
    if (!attention.is_none())
      backend_.attend = [&](const Matrix& qkv, const Matrix& output) { attention(view(qkv), view(output)); };
    const Context context = kernels_.context_on(stream, {}, model_->workspace_limits());
    return view(model_->forward(context, batch_of({arrays, "tokens"}), encoding));
  }

 private:
  WholeBatch batch_of(const Arguments& arguments) const {
    const int64_t tokens = arguments.array("tokens", {kAny}, "int32").shape[0];
    const auto sequences = arguments.scalar<int32_t>("sequences", 1);
    const auto longest = arguments.scalar<int32_t>("longest", 1);
    require(tokens <= model_->workspace_limits().rows && sequences <= EncoderModel::kMostSequences,
            "the batch is too large for the model");
    const auto integers = [&](const char* name, int64_t count) {
      return arguments.vector<int32_t>(name, count, "int32");
    };
    return {tokens,
            integers("tokens", tokens),
            integers("positions", tokens),
            integers("types", tokens),
            sequences,
            integers("starts", sequences + 1),
            longest,
            tokens == int64_t{sequences} * longest};
  }

  Kernels& kernels_;
  WithOtherAttention backend_;
  std::unique_ptr<EncoderModel> model_;
};

}  // namespace

void bind_passes(nb::module_& module) {
  nb::class_<Passes>(module, "Passes")
      .def(nb::init<Kernels&, const std::filesystem::path&, std::string_view, int64_t>(),
           nb::keep_alive<1, 2>())
      .def("queue", &Passes::queue, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace tercel::python
