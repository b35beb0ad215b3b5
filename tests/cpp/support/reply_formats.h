#pragma once

#include <array>

#include "text/reply_parser.h"

namespace tercel::testing {

inline const CallSyntax kHermes{CallSyntax::Body::object, "<tool_call>", "</tool_call>"};
inline const CallSyntax kLlama{CallSyntax::Body::bare, "<|python_tag|>"};
inline const CallSyntax kMistralList{CallSyntax::Body::list, "[TOOL_CALLS]"};
inline const CallSyntax kMistral{CallSyntax::Body::named, "[TOOL_CALLS]", "", "[CALL_ID]", "[ARGS]"};
inline const CallSyntax kFunctionTags{CallSyntax::Body::named, "<function=", "</function>", "", ">"};

/// One of each shape that the parser reads.
inline const std::array kCallSyntaxes = {CallSyntax{}, kHermes,  kLlama,
                                         kMistralList, kMistral, kFunctionTags};

inline ThoughtSyntax thinking(ThoughtSyntax::Start start) { return {start, "<think>", "</think>"}; }

}  // namespace tercel::testing
