// Finds back ends by name. A GPU back end is a module beside this library, loaded only when it is asked
// for, so that one installation also starts on a machine with no driver.
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "backends/cpu/backend.h"
#include "backends/reference/backend.h"
#include "core/check.h"
#include "core/fork.h"

namespace tercel {
namespace {

constexpr std::string_view kGpus[] = {"cuda", "rocm"};
constexpr std::string_view kRocmModules[] = {"rocm-cdna", "rocm-rdna3", "rocm-rdna4"};

constexpr std::string_view kEmulators[] = {"emulated-nvidia", "emulated-cdna", "emulated-rdna3",
                                           "emulated-rdna4"};

std::filesystem::path module_path(std::string_view name) {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&open_backend), &library);
  const std::string file = fmt::format("libtercel_{}.so", name);
  auto beside = std::filesystem::path(library.dli_fname).replace_filename(file);
  const char* folder = std::getenv("TERCEL_MODULES");  // for those of another build, such as the tests'
  return folder && !std::filesystem::exists(beside) ? std::filesystem::path(folder) / file : beside;
}

std::shared_ptr<Backend> open_file(const std::filesystem::path& path, std::string_view name) {
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);  // never closed: its objects may be anywhere
  void* create = module ? dlsym(module, "tercel_create_backend") : nullptr;
  if (!create) fail<DeviceError>("the {} back end cannot be loaded: {}", name, dlerror());
  static std::atomic<pid_t> user = 0;  // the process that first opened a GPU
  require<DeviceError>(user == 0 || user == this_process(), "a GPU was opened before this process forked: {}",
                       kSpawnInstead);
  std::shared_ptr<Backend> backend(reinterpret_cast<Backend* (*)()>(create)());
  user = this_process();
  return backend;
}

/// ROCm has a module for each lane map, and the one that has code for the device opens.
std::shared_ptr<Backend> open_module(std::string_view name) {
  const bool is_emulator = std::ranges::find(kEmulators, name) != std::end(kEmulators);
  require(is_emulator || std::ranges::find(kGpus, name) != std::end(kGpus),
          "unknown device {}: expected auto, cpu, cuda or rocm", quote(name));

  std::string why = fmt::format("this build of Tercel has no {} back end", name);
  for (const std::string_view module :
       name == "rocm" ? std::span<const std::string_view>(kRocmModules) : std::span(&name, 1)) {
    const auto path = module_path(module);
    try {
      if (std::filesystem::exists(path)) return open_file(path, name);
    } catch (const DeviceError& error) {
      why = error.what();
    }
  }
  throw DeviceError(why);
}

}  // namespace

std::shared_ptr<Backend> open_backend(std::string_view name, const BackendOptions& options) {
  constexpr int kMaxThreads = 1024;
  require(options.threads >= 0 && options.threads <= kMaxThreads, "threads is {}, expected 1 to {}",
          options.threads, kMaxThreads);
  if (name == "reference") return reference::create_backend();
  if (name == "auto") {
    for (const std::string_view gpu : kGpus) {
      try {
        return open_module(gpu);
      } catch (const DeviceError&) {
        continue;  // asking for it by name gives the reason
      }
    }
  } else if (name != "cpu") {
    return open_module(name);
  }
#if TERCEL_WITH_CPU
  return cpu::create_backend(options);
#else
  fail<DeviceError>("this build of Tercel has no cpu back end{}", name == "auto" ? ", and no GPU works" : "");
#endif
}

}  // namespace tercel
