#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "text/reply_parser.h"

namespace tercel::python {

void bind_replies(nb::module_& module) {
  using Start = ThoughtSyntax::Start;
  using Body = CallSyntax::Body;
  using Kind = ReplyPart::Kind;
  nb::enum_<Start>(module, "ThoughtStart")
      .value("never", Start::never)
      .value("optional", Start::optional)
      .value("begun", Start::begun)
      .value("resumed", Start::resumed);
  nb::enum_<Body>(module, "CallBody")
      .value("none", Body::none)
      .value("object", Body::object)
      .value("bare", Body::bare)
      .value("list", Body::list)
      .value("named", Body::named)
      .value("pythonic", Body::pythonic);
  nb::enum_<Kind>(module, "PartKind")
      .value("content", Kind::content)
      .value("reasoning", Kind::reasoning)
      .value("call", Kind::call)
      .value("arguments", Kind::arguments);
  nb::class_<ThoughtSyntax>(module, "ThoughtSyntax").def(nb::init<Start, std::string, std::string>());
  nb::class_<CallSyntax>(module, "CallSyntax")
      .def(nb::init<Body, std::string, std::string, std::string, std::string>());
  nb::class_<ReplyFormat>(module, "ReplyFormat")
      .def(nb::init())
      .def_rw("thoughts", &ReplyFormat::thoughts)
      .def_rw("calls", &ReplyFormat::calls)
      .def_rw("tools", &ReplyFormat::tools)
      .def_rw("name_comes_first", &ReplyFormat::name_comes_first);
  nb::class_<ReplyPart>(module, "ReplyPart")
      .def_ro("kind", &ReplyPart::kind)
      .def_ro("text", &ReplyPart::text);
  nb::class_<ReplyParser>(module, "ReplyParser")
      .def(nb::init<ReplyFormat>())
      .def("push", &ReplyParser::push)
      .def("finish", &ReplyParser::finish);
  module.def("measure_json", [](const nb::bytes& json) {
    const std::string_view text(json.c_str(), json.size());
    const nb::gil_scoped_release release;
    JsonScanner scanner;
    int64_t depth = 0;
    int64_t containers = 0;
    int64_t commas = 0;
    for (const char c : text) {
      const int64_t before = scanner.depth();
      scanner.push(c);
      depth = std::max(depth, scanner.depth());
      containers += scanner.depth() > before ? 1 : 0;
      commas += c == ',' && !scanner.in_string() ? 1 : 0;
    }
    return std::tuple(depth, containers, commas + 1);
  });
}

}  // namespace tercel::python
