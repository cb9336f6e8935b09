#pragma once

#include "artifact/manifest.h"
#include "checkpoint/checkpoint.h"
#include "loading/options.h"

namespace isoline::loading {

inline constexpr const char* kDummyIdentity = "dummy weights";

// Opens what a folder holds, in whichever format. `compiled` is its manifest, if it has one. Every
// file of a compiled model is checked here, before any is read.
std::shared_ptr<const checkpoint::Checkpoint> open_checkpoint(
    checkpoint::Folder folder, const std::optional<artifact::Manifest>& compiled,
    const Options& options, checkpoint::Contents contents);

}  // namespace isoline::loading
