#pragma once

#include <array>

#include "replies/reply_parser.h"

namespace tercel::testing {

/// One of each shape that the parser reads.
inline const std::array<CallSyntax, 6> kCallSyntaxes = {{
    {},
    {CallSyntax::Body::object, "<tool_call>", "</tool_call>"},
    {CallSyntax::Body::bare, "<|python_tag|>"},
    {CallSyntax::Body::list, "[TOOL_CALLS]"},
    {CallSyntax::Body::named, "[TOOL_CALLS]", "", "[CALL_ID]", "[ARGS]"},
    {CallSyntax::Body::named, "<function=", "</function>", "", ">"},
}};

inline ThoughtSyntax thinking(ThoughtSyntax::Start start) { return {start, "<think>", "</think>"}; }

}  // namespace tercel::testing
