#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/json_fields.h"
#include "base/token.h"

// The sections of tokenizer.json around its model. A step that is not implemented is refused by
// name, since skipping it would change the tokens without a sign.
namespace isoline::text {

class Normalizer {
 public:
  explicit Normalizer(const JsonFields& file);
  std::string operator()(std::string_view text) const;

 private:
  std::vector<std::function<std::string(std::string_view)>> steps_;
};

// Cuts text into the words that merges stay within.
class PreTokenizer {
 public:
  using Sink = std::function<void(std::string_view word)>;
  // `at_start` tells whether the text begins the whole input.
  using Step = std::function<void(std::string_view text, bool at_start, const Sink& sink)>;

  explicit PreTokenizer(const JsonFields& file);
  void operator()(std::string_view text, bool at_start, const Sink& sink) const;

 private:
  // `room` is how many more bytes the steps may pass on, all together.
  void run_from(size_t step, std::string_view text, bool at_start, size_t& room,
                const Sink& sink) const;

  std::vector<Step> steps_;
};

// The special tokens that go around a sequence.
struct PostProcessor {
  explicit PostProcessor(const JsonFields& file);

  std::vector<TokenId> before;
  std::vector<TokenId> after;

  // For two texts: before A between B after. The token type is 1 from some token of `between` on.
  struct Pair {
    std::vector<TokenId> before;
    std::vector<TokenId> between;
    std::vector<TokenId> after;
    std::optional<size_t> first_of_second_type = 0;  // None if it stays 0.
  };
  Pair pair;
};

// Tells which bytes a token stands for.
class TokenDecoder {
 public:
  explicit TokenDecoder(const JsonFields& file);
  // The first token of a text loses the space that encoding put before it.
  std::string operator()(std::string token, bool first) const;

 private:
  std::vector<std::function<std::string(const std::string&, bool first)>> steps_;
  bool strips_leading_space_ = false;
};

}  // namespace isoline::text
