#include "backends/cuda/kernels/entry_points.h"
