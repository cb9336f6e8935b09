#pragma once

#include "backends/interface/runs.h"
#include "base/matrix.h"

namespace isoline::verify {

// What integer weights see of `x`: the definition in runs.h, as plain loops.
Matrix round_in_runs(const Matrix& x, const backends::Runs& runs, size_t digits);

}  // namespace isoline::verify
