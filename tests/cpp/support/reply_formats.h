#pragma once

#include <array>

#include "text/reply_parser.h"

namespace tercel::testing {

inline const CallSyntax kHermes{CallSyntax::Body::object, "<tool_call>", "</tool_call>"};
inline const CallSyntax kLlama{CallSyntax::Body::bare, "<|python_tag|>"};
inline const CallSyntax kMistralList{CallSyntax::Body::list, "[TOOL_CALLS]"};
inline const CallSyntax kMistral{CallSyntax::Body::named, "[TOOL_CALLS]", "", "[CALL_ID]", "[ARGS]"};
inline const CallSyntax kFunctionTags{CallSyntax::Body::named, "<function=", "</function>", "", ">"};
inline const CallSyntax kPhi{CallSyntax::Body::list, "<|tool_call|>", "<|/tool_call|>"};
inline const CallSyntax kFunctools{CallSyntax::Body::list, "functools["};
inline const CallSyntax kOlmo{CallSyntax::Body::pythonic, "<function_calls>", "</function_calls>"};

/// One of each shape that the parser reads.
inline const std::array kCallSyntaxes = {CallSyntax{},  kHermes, kLlama,     kMistralList, kMistral,
                                         kFunctionTags, kPhi,    kFunctools, kOlmo};

inline ThoughtSyntax thinking(ThoughtSyntax::Start start) { return {start, "<think>", "</think>"}; }

}  // namespace tercel::testing
