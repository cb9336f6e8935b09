#pragma once

#include <functional>
#include <string>

#include "base/files.h"

// The parts of tokenizer.json that came with BERT.
namespace isoline::text {

struct BertNormalizer {
  explicit BertNormalizer(const JsonFields& step);

  std::string operator()(std::string_view text) const;

  bool cleans;
  bool parts_chinese;
  bool lowercases;
  bool strips_accents;
};

// Cuts at white space, and perhaps around each punctuation mark.
void split_words(bool at_punctuation, std::string_view text,
                 const std::function<void(std::string_view)>& sink);

// tokenizer.json, or what it would hold for a checkpoint that has only vocab.txt. As in
// transformers, tokenizer_config.json has the last word on BERT's normalizer.
JsonFields read_tokenizer_file(const Files& files);

}  // namespace isoline::text
