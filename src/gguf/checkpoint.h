#pragma once

#include "checkpoint/checkpoint.h"

namespace isoline::gguf {

// The folder's GGUF file, presented as transformers would have saved its model.
std::shared_ptr<const checkpoint::Checkpoint> open(const checkpoint::Folder& folder,
                                                   checkpoint::Contents contents);
// Only its tokenizer and chat template, whatever its architecture.
std::shared_ptr<const Files> open_tokenizer(const checkpoint::Folder& folder);

}  // namespace isoline::gguf
