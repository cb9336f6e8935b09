#pragma once

#include <string_view>

#include "graph/graph.h"

namespace isoline::graph {

// What the passes need to know of an op.
struct OpTraits {
  // Which columns of the inputs one column of the result depends on.
  enum class Reads : uint8_t {
    kSameColumn,
    kSomeColumns,  // Those of its head, its norm's span or its slice.
    kAllColumns,
  };

  std::string_view name;  // Such as "rms_norm".
  Reads reads;
  // Each row depends on the same row of the inputs alone, so unwanted rows can be dropped first.
  bool is_row_wise = false;
  bool is_indivisible = false;  // A rank makes all of its columns, or none.
  bool is_matmul = false;
};

OpTraits traits_of(const Op& op);

inline std::string_view name_of(const Op& op) { return traits_of(op).name; }

}  // namespace isoline::graph
