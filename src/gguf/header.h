#pragma once

#include "base/json_fields.h"
#include "checkpoint/folder.h"

// GGUF, llama.cpp's format. docs/gguf.md says what is read of it.
namespace isoline::gguf {

inline constexpr size_t kMaxHeaderBytes = size_t{128} << 20U;
inline constexpr size_t kMaxValues = size_t{1} << 22U;  // Of all the metadata.
inline constexpr size_t kMaxKeys = 4096;
inline constexpr size_t kMaxTensors = size_t{1} << 16U;

struct Header {
  JsonFields metadata;
  checkpoint::StoredTensors tensors;  // Their shapes are row-major, unlike in the file.
};

// Of one of the folder's files and, if that is split, of its other parts. Every tensor is checked
// to have a known type, and to lie within its file apart from the others.
Header read_header(const checkpoint::Folder& folder, const std::filesystem::path& path,
                   checkpoint::Contents contents);

}  // namespace isoline::gguf
