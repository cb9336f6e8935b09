#pragma once

#include <array>
#include <string_view>

#include "checkpoint/adapter/adapter_files.h"
#include "checkpoint/quant_configs/quant_config.h"

// The files of a model, apart from a checkpoint's weights.
namespace isoline::checkpoint {

inline constexpr std::array kTokenizerFiles{
    "tokenizer.json",      "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json",    "additional_chat_templates/tool_use.jinja",
    "vocab.txt",           "tiktoken.model",
};

inline constexpr std::array kSettingsFiles{
    "config.json",
    kModelOptFile,
    kGptqFile,
    "generation_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
    "2_Dense/config.json",
    "2_Dense/model.safetensors",
    "3_Dense/config.json",
    "3_Dense/model.safetensors",
    "4_Dense/config.json",
    "4_Dense/model.safetensors",
};

inline constexpr std::array kAdapterFiles{kAdapterConfigFile, kAdapterWeightFile,
                                          kAdapterPickleFile};

inline constexpr const char* kManifestFile = "isoline.json";
inline constexpr const char* kLayoutsFile = "weights.json";
inline constexpr std::string_view kProgramsFolder = "programs/";

// weights-N.bin
bool holds_packed_weights(std::string_view file);
// An executable for an accelerator.
bool holds_program(std::string_view file);
// Whether a compiled model's manifest may list it. No such name leads out of the folder.
bool belongs_to_compiled_model(std::string_view file);

// Whether it holds what NxD Inference compiles.
bool has_neuron_artifacts(const std::filesystem::path& folder);

}  // namespace isoline::checkpoint
