#include "engine/loading/device_choice.h"

#include "base/log.h"

namespace isoline::engine {

void choose_device(Options& options) {
  backends::find_device(options.device);
  if (options.activation_bits && options.device_traits().has_static_shapes) {
    log::info("--activation-bits has no effect: an accelerator multiplies in floats");
  }
}

}  // namespace isoline::engine
