#include "base/version.h"

namespace isoline {

std::string_view version() { return ISOLINE_VERSION; }

}  // namespace isoline
