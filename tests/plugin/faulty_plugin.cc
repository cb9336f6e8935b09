// A PJRT plug-in that passes everything on to the one in WRAPPED_PLUGIN, with the faults that other
// variables ask for.
#include <dlfcn.h>
#include <pjrt_c_api.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string>

namespace {

const PJRT_Api* wrapped() {
  static const PJRT_Api* const kApi = [] {
    void* library = ::dlopen(std::getenv("WRAPPED_PLUGIN"), RTLD_NOW);
    return reinterpret_cast<const PJRT_Api* (*)()>(::dlsym(library, "GetPjrtApi"))();
  }();
  return kApi;
}

// In each program that has MISCOMPILE_IF in it, the first MISCOMPILE_FROM becomes MISCOMPILE_TO.
PJRT_Error* miscompile(PJRT_Client_Compile_Args* args) {
  std::string text(args->program->code, args->program->code_size);
  const std::string from = std::getenv("MISCOMPILE_FROM");
  if (text.find(std::getenv("MISCOMPILE_IF")) != std::string::npos &&
      text.find(from) != std::string::npos) {
    text.replace(text.find(from), from.size(), std::getenv("MISCOMPILE_TO"));
  }
  PJRT_Program program = *args->program;
  program.code = text.data();
  program.code_size = text.size();
  PJRT_Client_Compile_Args own = *args;
  own.program = &program;
  PJRT_Error* error = wrapped()->PJRT_Client_Compile(&own);
  args->executable = own.executable;
  return error;
}

PJRT_Error* report_memory(PJRT_Device_MemoryStats_Args* args) {
  args->bytes_limit = std::stoll(std::getenv("DEVICE_BYTES"));
  args->bytes_limit_is_set = true;
  return nullptr;
}

}  // namespace

extern "C" const PJRT_Api* GetPjrtApi() {  // NOLINT(readability-identifier-naming)
  static PJRT_Api api;
  std::memcpy(&api, wrapped(), std::min(sizeof api, wrapped()->struct_size));
  if (std::getenv("MISCOMPILE_IF") != nullptr) api.PJRT_Client_Compile = miscompile;
  if (std::getenv("DEVICE_BYTES") != nullptr) api.PJRT_Device_MemoryStats = report_memory;
  return &api;
}
