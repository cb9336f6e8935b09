// A PJRT plug-in that passes everything on to the one in WRAPPED_PLUGIN, with the faults that other
// variables ask for.
#include <dlfcn.h>
#include <pjrt_c_api.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <numeric>
#include <set>
#include <span>
#include <string>
#include <vector>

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

// Only the wrapped plug-in can make a PJRT_Error.
[[noreturn]] void refuse(const std::string& reason) {
  std::fprintf(stderr, "the plug-in refuses %s\n", reason.c_str());
  std::_Exit(3);
}

double memory_fraction = 1;

// With LIKE_CUDA it takes the options of XLA's CUDA plug-in, and has its default share of memory.
// It refuses other options, and says which of Neuron's cores it would reserve.
PJRT_Error* create_client(PJRT_Client_Create_Args* args) {
  const bool is_cuda = std::getenv("LIKE_CUDA") != nullptr;
  if (is_cuda) memory_fraction = 0.75;
  std::vector<PJRT_NamedValue> passed_on;
  for (size_t i = 0; i < args->num_options; ++i) {
    const PJRT_NamedValue& option = args->create_options[i];
    const std::string name(option.name, option.name_size);
    const auto is_cudas = [&](const char* known, PJRT_NamedValue_Type type) {
      return is_cuda && name == known && option.type == type;
    };
    if (name == "cpu_device_count") {
      passed_on.push_back(option);
    } else if (is_cudas("memory_fraction", PJRT_NamedValue_kFloat)) {
      memory_fraction = option.float_value;
    } else if (!is_cudas("preallocate", PJRT_NamedValue_kBool) &&
               !is_cudas("allocator", PJRT_NamedValue_kString) &&
               !is_cudas("visible_devices", PJRT_NamedValue_kInt64List)) {
      refuse("the option " + name);
    }
  }
  if (const char* cores = std::getenv("NEURON_RT_VISIBLE_CORES")) {
    std::fprintf(stderr, "cores reserved: %s\n", cores);
  } else if (const char* count = std::getenv("NEURON_RT_NUM_CORES")) {
    std::fprintf(stderr, "cores reserved: any %s\n", count);
  }
  PJRT_Client_Create_Args own = *args;
  own.create_options = passed_on.data();
  own.num_options = passed_on.size();
  PJRT_Error* error = wrapped()->PJRT_Client_Create(&own);
  args->client = own.client;
  return error;
}

PJRT_Error* report_memory(PJRT_Device_MemoryStats_Args* args) {
  args->bytes_limit =
      static_cast<int64_t>(std::stod(std::getenv("DEVICE_BYTES")) * memory_fraction);
  args->bytes_limit_is_set = true;
  return nullptr;
}

std::mutex events_mutex;
std::set<PJRT_Event*> live_events;

// With NEEDS_EVENTS each execution must ask for its completion events, and they must not pile up.
PJRT_Error* execute_with_events(PJRT_LoadedExecutable_Execute_Args* args) {
  constexpr size_t kMostEvents = 32;
  if (args->device_complete_events == nullptr) refuse("an execution without completion events");
  if (PJRT_Error* error = wrapped()->PJRT_LoadedExecutable_Execute(args)) return error;
  const std::lock_guard lock(events_mutex);
  live_events.insert(args->device_complete_events,
                     args->device_complete_events + args->num_devices);
  if (live_events.size() > kMostEvents) refuse("more events, since none is destroyed");
  return nullptr;
}

PJRT_Error* destroy_event(PJRT_Event_Destroy_Args* args) {
  const std::lock_guard lock(events_mutex);
  live_events.erase(args->event);
  return wrapped()->PJRT_Event_Destroy(args);
}

// As XLA's plug-ins want it said: they take neither strides nor tiles.
bool is_row_major(const PJRT_Buffer_MemoryLayout& layout, size_t rank) {
  std::vector<int64_t> order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  return layout.type == PJRT_Buffer_MemoryLayout_Type_Tiled && layout.tiled.num_tiles == 0 &&
         std::ranges::equal(
             order, std::span(layout.tiled.minor_to_major, layout.tiled.minor_to_major_size));
}

// With COLUMN_MAJOR, a download that names no layout gets the device's, whose first axis is minor.
PJRT_Error* download_by_columns(PJRT_Buffer_ToHostBuffer_Args* args) {
  PJRT_Buffer_Dimensions_Args shape{PJRT_Buffer_Dimensions_Args_STRUCT_SIZE, nullptr, args->src};
  if (PJRT_Error* error = wrapped()->PJRT_Buffer_Dimensions(&shape)) return error;
  const PJRT_Buffer_MemoryLayout* layout = args->host_layout;
  if (layout != nullptr && !is_row_major(*layout, shape.num_dims)) refuse("this layout");
  if (PJRT_Error* error = wrapped()->PJRT_Buffer_ToHostBuffer(args)) return error;
  if (layout != nullptr || shape.num_dims < 2) return nullptr;

  PJRT_Event_Await_Args copied{PJRT_Event_Await_Args_STRUCT_SIZE, nullptr, args->event};
  if (PJRT_Error* error = wrapped()->PJRT_Event_Await(&copied)) return error;
  auto* out = static_cast<float*>(args->dst);  // Nothing else is downloaded.
  const size_t count = args->dst_size / sizeof(float);
  const std::vector by_rows(out, out + count);
  const size_t rows = shape.dims[0];
  const size_t columns = by_rows.size() / rows;
  for (size_t i = 0; i < by_rows.size(); ++i) out[i % columns * rows + i / columns] = by_rows[i];
  return nullptr;
}

}  // namespace

extern "C" const PJRT_Api* GetPjrtApi() {  // NOLINT(readability-identifier-naming)
  static PJRT_Api api;
  std::memcpy(&api, wrapped(), std::min(sizeof api, wrapped()->struct_size));
  api.PJRT_Client_Create = create_client;
  if (std::getenv("MISCOMPILE_IF") != nullptr) api.PJRT_Client_Compile = miscompile;
  if (std::getenv("DEVICE_BYTES") != nullptr) api.PJRT_Device_MemoryStats = report_memory;
  if (std::getenv("COLUMN_MAJOR") != nullptr) api.PJRT_Buffer_ToHostBuffer = download_by_columns;
  if (std::getenv("NEEDS_EVENTS") != nullptr) {
    api.PJRT_LoadedExecutable_Execute = execute_with_events;
    api.PJRT_Event_Destroy = destroy_event;
  }
  return &api;
}
