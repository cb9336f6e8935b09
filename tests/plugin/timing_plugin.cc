// A PJRT plug-in that passes everything on to the one in WRAPPED_PLUGIN, and notes in the file
// WAITS_FILE how many microseconds the device waits for the host between two steps.
#include <atomic>
#include <chrono>
#include <fstream>

#include "wrapped.h"

namespace {

using Clock = std::chrono::steady_clock;

// The first program of a step only looks up the embedding, so the device waits for the second.
constexpr int kLaunchesToGetBusy = 2;

struct Progress {
  std::atomic<Clock::time_point> idle_since;
  std::atomic<int> launches = kLaunchesToGetBusy;
};

Progress& progress() {
  static Progress shared;
  return shared;
}

// Only a step's last program gives a result that the host reads.
PJRT_Error* download(PJRT_Buffer_ToHostBuffer_Args* args) {
  PJRT_Buffer_ReadyEvent_Args ready{PJRT_Buffer_ReadyEvent_Args_STRUCT_SIZE, nullptr, args->src};
  if (PJRT_Error* error = wrapped()->PJRT_Buffer_ReadyEvent(&ready)) return error;
  const auto note = [](PJRT_Error* /*error*/, void* /*argument*/) {
    progress().idle_since = Clock::now();
    progress().launches = 0;
  };
  PJRT_Event_OnReady_Args then{PJRT_Event_OnReady_Args_STRUCT_SIZE, nullptr, ready.event, note};
  if (PJRT_Error* error = wrapped()->PJRT_Event_OnReady(&then)) return error;
  PJRT_Event_Destroy_Args gone{PJRT_Event_Destroy_Args_STRUCT_SIZE, nullptr, ready.event};
  if (PJRT_Error* error = wrapped()->PJRT_Event_Destroy(&gone)) return error;
  return wrapped()->PJRT_Buffer_ToHostBuffer(args);
}

PJRT_Error* execute(PJRT_LoadedExecutable_Execute_Args* args) {
  PJRT_Error* error = wrapped()->PJRT_LoadedExecutable_Execute(args);
  if (++progress().launches == kLaunchesToGetBusy) {
    const auto waited = Clock::now() - progress().idle_since.load();
    std::ofstream(std::getenv("WAITS_FILE"), std::ios::app)
        << std::chrono::duration<double, std::micro>(waited).count() << '\n';
  }
  return error;
}

}  // namespace

extern "C" const PJRT_Api* GetPjrtApi() {  // NOLINT(readability-identifier-naming)
  static PJRT_Api api = copy_of_wrapped();
  api.PJRT_Buffer_ToHostBuffer = download;
  api.PJRT_LoadedExecutable_Execute = execute;
  return &api;
}
