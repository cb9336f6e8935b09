#pragma once

#include <string>

#include "verify/drift.h"
#include "verify/logit_matching.h"

namespace isoline::verify {

// A page that stands alone, with the error drawn against position and against layer.
std::string html_report(std::string_view title, const LogitMatch& match, const Drift& drift,
                        std::string_view explanation);

}  // namespace isoline::verify
