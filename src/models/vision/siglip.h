#pragma once

#include "models/blocks/network.h"
#include "models/encoder.h"

namespace isoline::models::vision {

// SigLIP's vision transformer, which takes squares of one size. A family adds its projection to the
// language model, and finishes the graph.
class SiglipEncoder : public Encoder {
 public:
  PatchReader load_patch_reader() const override;

 protected:
  // Builds the tower in `net`, which it sets up, and returns each patch's output.
  ValueId build_tower(Network& net, const JsonFields& config, const std::string& prefix);

  size_t patch_size() const { return patch_size_; }
  size_t patches_a_side() const { return patches_a_side_; }

 private:
  size_t patch_size_ = 0;
  size_t patches_a_side_ = 0;
};

}  // namespace isoline::models::vision
