#include "backends/pjrt/device/client.h"

#include "base/error.h"

#ifdef ISOLINE_HAS_PJRT
#include "backends/pjrt/device/c_api_client.h"
#endif

namespace isoline::backends::pjrt {

std::unique_ptr<Client> open_plugin(const std::filesystem::path& file,
                                    [[maybe_unused]] const ClientOptions& options) {
#ifdef ISOLINE_HAS_PJRT
  return std::make_unique<CApiClient>(file, options);
#else
  fail("cannot use {}: this build lacked PJRT's header; run scripts/build again", file.string());
#endif
}

}  // namespace isoline::backends::pjrt
