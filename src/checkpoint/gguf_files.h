#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

// Which GGUF files make up the model that a user names.
namespace isoline::checkpoint {

inline constexpr std::string_view kGgufMagic = "GGUF";

// By its name or its first bytes, since Ollama's blobs have no extension.
bool is_gguf_file(const std::filesystem::path& path);

// The file itself; or all the parts that a name like "model-00002-of-00003.gguf" belongs to.
std::vector<std::string> gguf_parts(const std::string& path);

// The first part of the model among `files` that `label` names: a quantization such as Q4_K_M, or
// a file. Without a label it is the only model, or else the one in Q4_K_M; and none if there are
// safetensors or no model. Fails with what `place` has, if that is not exactly one.
std::optional<std::string> choose_gguf(const std::vector<std::string>& files,
                                       const std::string& label, const std::string& place);

// The file of the vision tower. Nothing in it says whose it is, so there is none unless all these
// files are types of one model and of one tower.
std::optional<std::string> choose_mmproj(const std::vector<std::string>& files);

// The names that these may want of a folder: its own files, and those one level down.
std::vector<std::string> files_under(const std::filesystem::path& folder);

}  // namespace isoline::checkpoint
