#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "checkpoint/quantization.h"

// What a config says of how each matrix is stored. The tensors are then held to that.
namespace isoline::checkpoint {

// A part of a model that has a matrix.
struct Module {
  enum class Role : uint8_t { kProjection, kHead, kEmbedding };
  // When its matrix may be plain in a quantized checkpoint. For MoE models and hybrids the lists in
  // configs are too often incomplete, or name the modules otherwise, so the tensors decide.
  enum class Plain : uint8_t { kIfListed, kPossibly, kUsually };

  std::string name;  // Such as model.layers.3.mlp.up_proj.
  Role role;
  size_t rows;
  size_t columns;
  Plain plain = Plain::kIfListed;
  float dummy_gain = 1;  // Of a plain matrix of random values.
};

enum class Need : uint8_t { kAbsent, kOptional, kRequired };

struct Scheme {
  // Where the codes are, for N rows of K. Slot 0 of a word is its lowest bits.
  enum class Packing : uint8_t {
    kBytes,       // weight [N, K], of FP8 or signed bytes
    kCompressed,  // weight_packed [N, K / slots]
    kGptq,        // qweight [K / slots, N]
    kAwq,         // qweight [K, N / slots], in AWQ's order of slots
    kModelOpt,    // weight [N, K / 2]
  };
  enum class Scales : uint8_t {
    kFloats,
    kExponents,       // E8M0
    kOverGlobal,      // E4M3, divided by weight_global_scale
    kTimesSecondary,  // E4M3, times weight_scale_2
  };

  Packing packing;
  Code code;
  std::optional<size_t> group;           // Columns that share a scale; none for all.
  std::optional<size_t> block_rows = 1;  // Rows that share a scale; none for all.
  Scales scales = Scales::kFloats;
  const char* scale_name = "weight_scale";
  bool symmetric = true;
  bool zeros_less_one = false;  // As the first version of GPTQ stores them.
  bool reordered = false;       // Whether a g_idx puts columns into groups out of order.
  Need input_scale = Need::kAbsent;
  bool may_be_plain = false;   // The config leaves it to the tensors,
  bool usually_plain = false;  // and dummy weights should be plain.
};

struct QuantConfig {
  // The values of --quantization that name it, its own first. Empty if nothing is announced.
  std::vector<std::string> names;
  // None for a plain matrix.
  std::function<std::optional<Scheme>(const Module&)> scheme_of;
  Need cache_scales = Need::kOptional;
};

inline constexpr const char* kModelOptFile = "hf_quant_config.json";
inline constexpr const char* kGptqFile = "quantize_config.json";

// Reads config.json's quantization, or else a side file's. Refuses what it does not know.
QuantConfig read_quant_config(const JsonFields& config, const Files& files);

// Each takes its own part of a config.
QuantConfig compressed_tensors_config(const JsonFields& settings);
QuantConfig fp8_config(const JsonFields& settings);
QuantConfig fbgemm_config(const JsonFields& settings);
QuantConfig modelopt_config(const JsonFields& outer);
QuantConfig gptq_config(const JsonFields& settings);
QuantConfig awq_config(const JsonFields& settings);
QuantConfig auto_round_config(const JsonFields& settings);

// For the schemes: the code for a key that gives 4 or 8 bits.
Code integer_code(const JsonFields& settings, std::string_view key, int64_t fallback);
// A group size, which is none for -1.
std::optional<size_t> group_size(const JsonFields& settings, std::optional<size_t> fallback);
// Sets the scheme's block from a key that gives [rows, columns].
void read_block(const JsonFields& settings, std::string_view key, Scheme& scheme);
// Quantizes every projection but those that `skipped` names.
std::function<std::optional<Scheme>(const Module&)> all_but(std::vector<std::string> skipped,
                                                            Scheme scheme);

}  // namespace isoline::checkpoint
