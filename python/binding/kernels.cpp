// The kernels as a library: ops on the caller's arrays and stream.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <map>
#include <mutex>
#include <numeric>

#include "attention_call.h"
#include "backends/lane_probe.h"
#include "core/attention_checks.h"
#include "models/encoder_model.h"

namespace tercel::python {
namespace {

/// One back end, and a workspace for each stream that it has been called on. The GIL guards its state.
class Kernels {
 public:
  explicit Kernels(std::string_view device)
      : backend_(open_backend(device)),
        is_host_(backend_->info().is_host),
        status_(backend_->allocate_staging(sizeof(Status))) {}

  std::vector<std::string> names() const { return backend_->kernels(); }

  void attention(uintptr_t stream, std::string_view kernel, const nb::dict& arguments) {
    AttentionCall call(Arguments(arguments, "q"));
    const Context context = context_on(stream, kernel);
    for (const RotaryAppend& append : call.appends) validate(append);  // a refusal comes before any write
    validate(call.attention);

    Status own = Status::ok;
    Status* status = call.attention.status = is_host_ ? &own : status_.data<Status>();
    const nb::gil_scoped_release release;
    for (RotaryAppend& append : call.appends) {
      append.status = status;
      backend_->rotary_append(context, append);
      throw_if_failed(own);
    }
    backend_->attention(context, call.attention);
    throw_if_failed(own);
  }

  std::unique_ptr<Weight> pack(const Int4Matrix& matrix, std::string_view dtype) {
    return backend_->pack(matrix, parse_dtype(dtype));
  }

  /// out = x W, where x is [rows, inputs].
  void linear(uintptr_t stream, std::string_view kernel, const Weight& weight, const nb::dict& arrays) {
    const Arguments arguments(arrays, "x");
    const Array& x = arguments.array("x", {kAny, weight.inputs()});
    const int64_t rows = x.shape[0];
    const auto matrix_of = [&](const Array& array) {
      return Matrix{array.data, parse_dtype(array.dtype), rows, array.shape[1],
                    rows > 1 ? array.strides[0] : array.shape[1]};
    };
    const Linear op{.input = matrix_of(x),
                    .weight = &weight,
                    .output = matrix_of(arguments.array("out", {rows, weight.outputs()}))};
    const Context context = context_on(stream, kernel, {rows, weight.inputs()});
    const nb::gil_scoped_release release;
    // On the host, the callers of all threads share one workspace.
    const std::unique_lock lock =
        is_host_ ? std::unique_lock(host_workspace_) : std::unique_lock<std::mutex>();
    backend_->linear(context, op);
  }

  std::unique_ptr<EncoderModel> load(const std::filesystem::path& folder, std::string_view dtype,
                                     int64_t tokens) {
    const Settings config = Settings::read(folder / "config.json");
    return std::make_unique<EncoderModel>(*backend_, Checkpoint(folder, config),
                                          EncoderArchitecture::read(folder, config),
                                          LoadOptions{parse_dtype(dtype)}, tokens);
  }

  /// Queues a pass for a benchmark, which vouches for the arrays' values. Returns a DLPack capsule of the
  /// model's own memory. Unless it is None, `attention` queues that op instead, and takes two such capsules.
  nb::object forward(uintptr_t stream, const EncoderModel& model, const nb::dict& arrays, Encoding encoding,
                     nb::handle attention) {
    const Arguments arguments(arrays, "tokens");
    const int64_t tokens = arguments.array("tokens", {kAny}, "int32").shape[0];
    const auto sequences = arguments.scalar<int32_t>("sequences", 1);
    const auto longest = arguments.scalar<int32_t>("longest", 1);
    require(tokens <= model.workspace_limits().rows && sequences <= EncoderModel::kMostSequences,
            "the batch is too large for the model");
    const auto integers = [&](const char* name, int64_t count) {
      return arguments.vector<int32_t>(name, count, "int32");
    };
    const WholeBatch batch{tokens,
                           integers("tokens", tokens),
                           integers("positions", tokens),
                           integers("types", tokens),
                           sequences,
                           integers("starts", sequences + 1),
                           longest,
                           tokens == int64_t{sequences} * longest};

    const auto view = [&](const Matrix& m) {
      const int64_t strides[] = {m.stride, 1};
      return capsule_of(m.data, {static_cast<size_t>(m.rows), static_cast<size_t>(m.columns)}, strides,
                        name_of(m.dtype), nb::find(model));
    };
    EncoderModel::OtherAttention other;
    if (!attention.is_none())
      other = [&](const Matrix& qkv, const Matrix& output) { attention(view(qkv), view(output)); };
    return view(model.forward(context_on(stream, {}, model.workspace_limits()), batch, encoding, other));
  }

  /// The bytes of a contiguous array, after the work on `kOwnStream`.
  nb::bytes fetch(const Array& array) {
    std::string bytes(std::reduce(array.shape.begin(), array.shape.end(),
                                  int64_t{dlpack_type(array.dtype).bits} / 8, std::multiplies{}),
                      '\0');
    Stream& stream = *context_on(kOwnStream, {}).stream;
    stream.copy(bytes.data(), array.data, bytes.size());
    stream.synchronize();
    return nb::bytes(bytes.data(), bytes.size());
  }

  /// As `LaneProbe`, or None if the back end has no matrix instruction.
  std::optional<std::string> probe_lanes(std::string_view dtype) {
    auto* probe = dynamic_cast<LaneProbe*>(backend_.get());
    return probe ? std::optional(probe->probe_lanes(parse_dtype(dtype))) : std::nullopt;
  }

  void check_status() const { throw_if_failed(std::exchange(*status_.data<Status>(), Status::ok)); }

  /// Waits for the default stream.
  void synchronize() { context_on(0, {}).stream->synchronize(); }

  /// A DLPack capsule on the device, filled with `pattern` over and over, or with zeros if that is empty.
  nb::object allocate(const std::vector<size_t>& shape, std::string_view dtype, const nb::bytes& pattern) {
    const size_t bytes =
        std::reduce(shape.begin(), shape.end(), size_t{dlpack_type(dtype).bits} / 8, std::multiplies{});
    auto buffer = std::make_unique<Buffer>(backend_->allocate(bytes));
    Stream& stream = *context_on(kOwnStream, {}).stream;
    for (size_t at = 0; pattern.size() > 0 && at < bytes; at += pattern.size()) {
      stream.copy(buffer->data() + at, pattern.c_str(), std::min(pattern.size(), bytes - at));
    }
    stream.synchronize();

    void* data = buffer->data();
    const nb::capsule owner(buffer.release(),
                            [](void* owned) noexcept { delete static_cast<Buffer*>(owned); });
    return capsule_of(data, shape, nullptr, dtype, owner);
  }

  /// Returns a function that replays the ops which `calls` queues on stream `kOwnStream`, and waits for them.
  Stream::Task record(const Stream::Task& calls) {
    Stream* stream = context_on(kOwnStream, {}).stream;
    return [stream, replay = stream->record(calls)] {
      replay();
      stream->synchronize();
    };
  }

  static constexpr uintptr_t kOwnStream = ~uintptr_t{0};

 private:
  struct Lane {
    std::unique_ptr<Stream> stream;
    std::vector<Buffer>
        workspaces;  ///< the last is the largest; queued work and graphs may still use the others
  };

  static nb::dlpack::dtype dlpack_type(std::string_view name) {
    using enum nb::dlpack::dtype_code;
    if (name == "int32") return nb::dtype<int32_t>();
    const DType dtype = parse_dtype(name);
    return {static_cast<uint8_t>(dtype == DType::bfloat16 ? Bfloat : Float),
            static_cast<uint8_t>(8 * size_of(dtype)), 1};
  }

  /// The emulator's memory is the host's.
  int dlpack_device() const {
    const std::string name = backend_->info().backend;
    return name == "cuda"   ? nb::device::cuda::value
           : name == "rocm" ? nb::device::rocm::value
                            : nb::device::cpu::value;
  }

  nb::object capsule_of(void* data, const std::vector<size_t>& shape, const int64_t* strides,
                        std::string_view dtype, nb::handle owner) const {
    return nb::cast(
        nb::ndarray<>(data, shape.size(), shape.data(), owner, strides, dlpack_type(dtype), dlpack_device()));
  }

  Context context_on(uintptr_t handle, std::string_view kernel, const WorkspaceLimits& limits = {}) {
    Lane& lane = lanes_[handle];
    const size_t bytes = backend_->workspace_bytes(limits);
    if (lane.workspaces.empty() || lane.workspaces.back().size() < bytes)
      lane.workspaces.push_back(backend_->allocate(std::bit_ceil(bytes)));
    if (!lane.stream) {
      void* theirs = reinterpret_cast<void*>(handle);  // NOLINT(performance-no-int-to-ptr)
      lane.stream = handle == kOwnStream ? backend_->create_stream() : backend_->borrow_stream(theirs);
    }
    return {lane.stream.get(), lane.workspaces.back().bytes(), kernel};
  }

  std::shared_ptr<Backend> backend_;
  bool is_host_;
  Buffer status_;
  std::mutex host_workspace_;
  std::map<uintptr_t, Lane> lanes_;
};

}  // namespace

void bind_kernels(nb::module_& module) {
  const nb::class_<Weight> weight(module, "Weight");
  const nb::class_<EncoderModel> model(module, "EncoderModel");
  nb::class_<Kernels>(module, "Kernels")
      .def(nb::init<std::string_view>())
      .def_prop_ro("names", &Kernels::names)
      .def("attention", &Kernels::attention)
      .def("pack", &Kernels::pack, nb::keep_alive<0, 1>())
      .def("linear", &Kernels::linear)
      .def("load", &Kernels::load, nb::keep_alive<0, 1>())
      .def("forward", &Kernels::forward, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("fetch", &Kernels::fetch)
      .def("probe_lanes", &Kernels::probe_lanes)
      .def("check_status", &Kernels::check_status)
      .def("synchronize", &Kernels::synchronize)
      .def("allocate", &Kernels::allocate)
      .def("record", &Kernels::record);
  module.attr("OWN_STREAM") = Kernels::kOwnStream;
}

}  // namespace tercel::python
