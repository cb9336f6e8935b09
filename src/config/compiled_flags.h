#pragma once

#include "config/flag.h"
#include "loading/compiling/compile.h"

namespace isoline::config {

// Those of the options that a compiled model keeps, where they are not the program's own defaults.
// What suits only one machine, or grants access to anything, is never among them.
loading::Defaults defaults_to_save(const loading::Options& options);

// Takes the defaults and adapters of the model, if it is a compiled one. Its place in a table is
// after the flags that find the model, and before those that may override it.
Flag saved_defaults(loading::Options& options);

// --compiled-model-path and its kin.
Flags compile_flags(loading::Options& options);

// Chooses the device, and then honours those and NEURON_COMPILED_ARTIFACTS. With `own_batch`,
// max_num_seqs suits only this command, and is not saved for a later server to find.
void prepare_model(loading::Options& options, bool own_batch = false);

}  // namespace isoline::config
