// What a GGUF file's metadata says in place of the JSON files of a checkpoint's folder. Each function returns
// the text of one such file, so everything that reads those serves GGUF too.
#pragma once

#include <string>

#include "checkpoint/gguf.h"

namespace tercel::families {

/// Throws `CheckpointError` for an architecture that we do not run, and for any key of it that we do not
/// apply.
std::string gguf_config(const GgufFile& file);
std::string gguf_generation_config(const GgufFile& file);

/// Empty if the file has no vocabulary. Only encoding needs the merges, which are most of the work.
std::string gguf_tokenizer(const GgufFile& file, bool with_merges);
std::string gguf_tokenizer_config(const GgufFile& file);

/// Whether llama.cpp's converter interleaves the rotary pairs in the query and key weights.
bool gguf_interleaves_rotary(std::string_view architecture);

}  // namespace tercel::families
