#pragma once

#include "config/flag.h"
#include "loading/options.h"

namespace isoline::config {

// inference_demo's flags for quantization, most of which count only beside their switch.
class QuantizationFlags {
 public:
  Flags flags();
  void apply(loading::Options& options) const;

 private:
  bool weights_ = false;
  graph::Recipe recipe_{{checkpoint::Code::kUint8, checkpoint::Granularity::kTensor}};
  bool cache_ = false;
  bool direct_cast_ = true;
  DType cache_type_ = DType::kE4m3;
};

}  // namespace isoline::config
