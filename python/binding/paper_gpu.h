// An H100 on paper: the GPU back end's own host side, whose launches are written down instead of run.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tercel/backend.h"

namespace tercel::python {

struct Launch {
  std::string work;
  std::string kernel;  ///< with its plan, if it has one
};

/// Its memory does not exist, but for staging memory, and its copies do nothing.
std::unique_ptr<Backend> open_paper_gpu();

/// Those of this thread, since the last call.
std::vector<Launch> take_launches();

}  // namespace tercel::python
