#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "replies/reply_parser.h"

namespace tercel::python {

void bind_replies(nb::module_& module) {
  using Thinking = ReplyFormat::Thinking;
  using Calls = ReplyFormat::Calls;
  using Kind = ReplyPart::Kind;
  nb::enum_<Thinking>(module, "Thinking")
      .value("none", Thinking::none)
      .value("optional", Thinking::optional)
      .value("begun", Thinking::begun);
  nb::enum_<Calls>(module, "Calls")
      .value("none", Calls::none)
      .value("tagged", Calls::tagged)
      .value("bare", Calls::bare);
  nb::enum_<Kind>(module, "PartKind")
      .value("content", Kind::content)
      .value("reasoning", Kind::reasoning)
      .value("call", Kind::call)
      .value("arguments", Kind::arguments);
  nb::class_<ReplyFormat>(module, "ReplyFormat")
      .def(nb::init<Thinking, Calls, std::vector<std::string>>())
      .def_ro("thinking", &ReplyFormat::thinking)
      .def_ro("calls", &ReplyFormat::calls);
  nb::class_<ReplyPart>(module, "ReplyPart")
      .def_ro("kind", &ReplyPart::kind)
      .def_ro("text", &ReplyPart::text);
  nb::class_<ReplyParser>(module, "ReplyParser")
      .def(nb::init<ReplyFormat>())
      .def("push", &ReplyParser::push)
      .def("finish", &ReplyParser::finish);
  module.def("is_nested_beyond", [](const nb::bytes& json, int64_t depth) {
    const std::string_view text(json.c_str(), json.size());
    const nb::gil_scoped_release release;
    return is_nested_beyond(text, depth);
  });
}

}  // namespace tercel::python
