#include "text/tokenizer/stages.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "text/tokenizer/bert.h"
#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/charsmap.h"
#include "text/tokenizer/pattern.h"
#include "text/unicode.h"

namespace isoline::text {
namespace {

using Sink = PreTokenizer::Sink;

constexpr size_t kMaxSteps = 64;
constexpr size_t kMaxInsertedBytes = 64;
constexpr size_t kMaxGrowth = 32;
constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
// The library's Digits step follows Unicode 17, a version ahead of its patterns.
constexpr std::string_view kDigit = R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])";

std::string type_of(const JsonFields& step) { return step.require<std::string>("type"); }

[[noreturn]] void reject_type(const JsonFields& step) {
  step.reject("type", fmt::format("is '{}', which is not supported", type_of(step)));
}

// What a step puts into the text, perhaps for each of its characters.
std::string inserted(const JsonFields& step, const char* key) {
  auto text = step.require<std::string>(key);
  if (text.size() > kMaxInsertedBytes)
    step.reject(key, fmt::format("is longer than {} bytes", kMaxInsertedBytes));
  return text;
}

// Steps that each lengthen the last one's result would soon fill the memory.
size_t room_for(std::string_view text) { return kMaxGrowth * (text.size() + 8); }

void check_growth(size_t bytes, size_t room, const char* stage) {
  if (bytes > room)
    reject("tokenizer.json: '{}' makes a text over {} times as long", stage, kMaxGrowth);
}

// The steps under `key`, with each Sequence replaced by the steps under its `members`.
std::vector<JsonFields> steps_of(const JsonFields& parent, const char* key, const char* members) {
  std::vector<JsonFields> steps;
  for (const JsonFields& step : parent.list<JsonFields>(key)) {
    const auto parts =
        type_of(step) == "Sequence" ? steps_of(step, members, members) : std::vector{step};
    steps.insert(steps.end(), parts.begin(), parts.end());
  }
  if (steps.size() > kMaxSteps) parent.reject(key, fmt::format("has over {} steps", kMaxSteps));
  return steps;
}

std::string replace(const Pattern& pattern, std::string_view content, std::string_view text) {
  std::string result;
  pattern.cut(text,
              [&](std::string_view piece, bool matched) { result += matched ? content : piece; });
  return result;
}

// What becomes of the matches when text is split at a pattern.
enum class Matches : uint8_t { kRemoved, kIsolated, kWithPrevious, kWithNext, kContiguous };

void split_by(const Pattern& pattern, Matches rule, bool invert, std::string_view text,
              const Sink& sink) {
  std::string_view word;
  bool word_matched = false;  // Of its last piece.
  pattern.cut(text, [&](std::string_view piece, bool found) {
    const bool matched = found != invert;
    const bool joins = (rule == Matches::kWithPrevious && matched && !word_matched) ||
                       (rule == Matches::kWithNext && !matched && word_matched) ||
                       (rule == Matches::kContiguous && matched == word_matched);
    if (joins && !word.empty()) {
      word = {word.data(), word.size() + piece.size()};
    } else {
      if (!word.empty()) sink(word);
      word = rule == Matches::kRemoved && matched ? std::string_view() : piece;
    }
    word_matched = matched;
  });
  if (!word.empty()) sink(word);
}

PreTokenizer::Step split_step(Pattern pattern, Matches rule, bool invert = false) {
  return [pattern = std::move(pattern), rule, invert](std::string_view text, bool /*at_start*/,
                                                      const Sink& sink) {
    split_by(pattern, rule, invert, text, sink);
  };
}

Matches read_behavior(const JsonFields& step) {
  static const std::map<std::string, Matches> kRules{
      {"Removed", Matches::kRemoved},
      {"Isolated", Matches::kIsolated},
      {"MergedWithPrevious", Matches::kWithPrevious},
      {"MergedWithNext", Matches::kWithNext},
      {"Contiguous", Matches::kContiguous},
  };
  const auto rule = kRules.find(step.require<std::string>("behavior"));
  if (rule == kRules.end()) step.reject("behavior", "is not supported");
  return rule->second;
}

struct Metaspace {
  explicit Metaspace(const JsonFields& step)
      : marker(inserted(step, "replacement")),
        scheme(step.get("add_prefix_space", true)
                   ? step.get<std::string>("prepend_scheme", "always")
                   : "never") {
    if (marker.empty()) step.reject("replacement", "is empty");
    if (scheme != "always" && scheme != "first" && scheme != "never") {
      step.reject("prepend_scheme", "is not supported");
    }
  }

  void operator()(std::string_view text, bool at_start, const Sink& sink) const {
    const std::string marked = replace_all(text, " ", marker);
    const bool prepend = scheme == "always" || (scheme == "first" && at_start);
    sink(prepend && !marked.starts_with(marker) ? marker + marked : marked);
  }

  std::string marker;
  std::string scheme;
};

std::string decode_byte_token(const std::string& token, bool /*first*/) {
  unsigned char byte = 0;
  const bool is_byte = token.size() == 6 && token.starts_with("<0x") && token.ends_with('>') &&
                       std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5];
  return is_byte ? std::string(1, static_cast<char>(byte)) : token;
}

std::string strip_spaces(bool left, bool right, std::string_view text) {
  while (left && !text.empty() && is_white_space(first_character(text).code))
    text.remove_prefix(first_character(text).size);
  while (right && !text.empty() && is_white_space(last_character(text).code))
    text.remove_suffix(last_character(text).size);
  return std::string(text);
}

std::string decode_word_piece(const std::string& prefix, bool cleans, const std::string& token,
                              bool first) {
  if (first) return token;
  if (token.starts_with(prefix)) return token.substr(prefix.size());
  const auto begins = [&](std::string_view start) { return token.starts_with(start); };
  const bool joins = cleans && std::ranges::any_of(split(". ? ! , n't 'm 's 've 're", " "), begins);
  return joins ? token : " " + token;
}

std::vector<TokenId> special_ids(const JsonFields& step, const JsonFields& piece) {
  const auto name = piece.require<JsonFields>("SpecialToken").require<std::string>("id");
  return step.require<JsonFields>("special_tokens").require<JsonFields>(name).list<TokenId>("ids");
}

PostProcessor::Pair read_pair_template(const JsonFields& step) {
  PostProcessor::Pair pair{.first_of_second_type = std::nullopt};
  const std::array parts{&pair.before, &pair.between, &pair.after};
  size_t texts = 0;
  for (const JsonFields& piece : step.list<JsonFields>("pair")) {
    const bool is_text = piece.has("Sequence");
    const auto type = piece.require<JsonFields>(is_text ? "Sequence" : "SpecialToken");
    if (texts == 1 && !pair.first_of_second_type && type.get<size_t>("type_id", 0) == 1)
      pair.first_of_second_type = pair.between.size();
    if (is_text && ++texts == parts.size()) step.reject("pair", "has more than two texts");
    if (!is_text) std::ranges::copy(special_ids(step, piece), std::back_inserter(*parts[texts]));
  }
  return pair;
}

TokenId id_in_pair(const JsonFields& step, const char* key) {
  const Json* pair = step.find(key);
  if (pair == nullptr || !pair->is_array() || pair->size() != 2)
    step.reject(key, "must be a token and its id");
  return step.convert<TokenId>((*pair)[1], key);
}

}  // namespace

Normalizer::Normalizer(const JsonFields& file) {
  static const std::map<std::string, NormalForm> kForms{{"NFC", NormalForm::kNfc},
                                                        {"NFD", NormalForm::kNfd},
                                                        {"NFKC", NormalForm::kNfkc},
                                                        {"NFKD", NormalForm::kNfkd}};
  for (const JsonFields& step : steps_of(file, "normalizer", "normalizers")) {
    const std::string type = type_of(step);
    if (kForms.contains(type)) {
      steps_.emplace_back(
          [form = kForms.at(type)](std::string_view text) { return normalize(text, form); });
    } else if (type == "BertNormalizer") {
      steps_.emplace_back(BertNormalizer(step));
    } else if (type == "Precompiled") {
      steps_.emplace_back(Charsmap(step));
    } else if (type == "Strip") {
      steps_.emplace_back(std::bind_front(strip_spaces, step.get("strip_left", true),
                                          step.get("strip_right", true)));
    } else if (type == "Prepend") {
      steps_.emplace_back([prefix = inserted(step, "prepend")](std::string_view text) {
        return text.empty() ? "" : prefix + std::string(text);
      });
    } else if (type == "Replace") {
      steps_.emplace_back(std::bind_front(
          replace, Pattern::read(step.require<JsonFields>("pattern")), inserted(step, "content")));
    } else {
      reject_type(step);
    }
  }
}

std::string Normalizer::operator()(std::string_view text) const {
  std::string result(text);
  for (const auto& step : steps_) {
    result = step(result);
    check_growth(result.size(), room_for(text), "normalizer");
  }
  return result;
}

PreTokenizer::PreTokenizer(const JsonFields& file) {
  for (const JsonFields& step : steps_of(file, "pre_tokenizer", "pretokenizers")) {
    const std::string type = type_of(step);
    if (type == "Split") {
      steps_.push_back(split_step(Pattern::read(step.require<JsonFields>("pattern")),
                                  read_behavior(step), step.get("invert", false)));
    } else if (type == "BertPreTokenizer" || type == "WhitespaceSplit") {
      steps_.emplace_back([is_bert = type == "BertPreTokenizer"](
                              std::string_view text, bool /*at_start*/, const Sink& sink) {
        split_words(is_bert, text, sink);
      });
    } else if (type == "Digits") {
      steps_.push_back(split_step(Pattern::regex(kDigit), step.get("individual_digits", false)
                                                              ? Matches::kIsolated
                                                              : Matches::kContiguous));
    } else if (type == "Metaspace") {
      const Metaspace metaspace(step);
      steps_.emplace_back(metaspace);
      if (step.get("split", true)) {
        steps_.push_back(split_step(Pattern::literal(metaspace.marker), Matches::kWithNext));
      }
    } else if (type == "ByteLevel") {
      if (step.get("add_prefix_space", true)) {
        steps_.emplace_back([](std::string_view text, bool /*at_start*/, const Sink& sink) {
          sink((text.starts_with(' ') ? "" : " ") + std::string(text));
        });
      }
      if (step.get("use_regex", true)) {
        steps_.push_back(split_step(Pattern::regex(kGpt2Words), Matches::kIsolated));
      }
      steps_.emplace_back([](std::string_view text, bool /*at_start*/, const Sink& sink) {
        sink(spell_bytes(text));
      });
    } else {
      reject_type(step);
    }
  }
}

void PreTokenizer::operator()(std::string_view text, bool at_start, const Sink& sink) const {
  size_t room = steps_.size() * room_for(text);
  run_from(0, text, at_start, room, sink);
}

void PreTokenizer::run_from(size_t step, std::string_view text, bool at_start, size_t& room,
                            const Sink& sink) const {
  if (step == steps_.size()) return sink(text);
  bool first = at_start;
  steps_[step](text, at_start, [&](std::string_view word) {
    check_growth(word.size(), room, "pre_tokenizer");
    room -= word.size();
    run_from(step + 1, word, std::exchange(first, false), room, sink);
  });
}

PostProcessor::PostProcessor(const JsonFields& file) {
  for (const JsonFields& step : steps_of(file, "post_processor", "processors")) {
    if (type_of(step) == "ByteLevel") continue;  // It only adjusts offsets.
    if (type_of(step) == "BertProcessing" || type_of(step) == "RobertaProcessing") {
      before = {id_in_pair(step, "cls")};
      after = {id_in_pair(step, "sep")};
      pair = type_of(step) == "BertProcessing"
                 ? Pair{before, after, after, 1}
                 : Pair{before, {after[0], after[0]}, after, std::nullopt};
      continue;
    }
    if (type_of(step) != "TemplateProcessing") reject_type(step);
    pair = read_pair_template(step);
    auto position = before.begin();
    std::vector<TokenId>* side = &before;
    for (const JsonFields& piece : step.list<JsonFields>("single")) {
      if (piece.has("Sequence")) {
        side = &after;
        position = after.end();
        continue;
      }
      for (const TokenId id : special_ids(step, piece)) position = side->insert(position, id) + 1;
    }
  }
}

TokenDecoder::TokenDecoder(const JsonFields& file) {
  bool fused = false;  // From here on, a step sees the whole text rather than one token.
  for (const JsonFields& step : steps_of(file, "decoder", "decoders")) {
    const std::string type = type_of(step);
    if (type == "Fuse") {
      fused = true;
    } else if (type == "Strip" && fused && step.require<std::string>("content") == " " &&
               step.require<size_t>("start") == 1 && step.require<size_t>("stop") == 0) {
      strips_leading_space_ = true;
    } else if (type == "ByteLevel" && !fused) {
      steps_.emplace_back([](const std::string& token, bool /*first*/) {
        return unspell_bytes(token).value_or(token);
      });
    } else if (type == "WordPiece" && !fused) {
      steps_.emplace_back(std::bind_front(decode_word_piece, step.get<std::string>("prefix", "##"),
                                          step.get("cleanup", true)));
    } else if (type == "ByteFallback" && !fused) {
      steps_.emplace_back(decode_byte_token);
    } else if (type == "Replace" && !fused) {
      const auto from = step.require<JsonFields>("pattern").require<std::string>("String");
      if (from.empty()) step.reject("pattern", "is empty");
      steps_.emplace_back(
          [from, to = inserted(step, "content")](const std::string& token, bool /*first*/) {
            return replace_all(token, from, to);
          });
    } else if (type == "Metaspace" && !fused) {
      steps_.emplace_back([metaspace = Metaspace(step)](const std::string& token, bool first) {
        return replace_all(token, metaspace.marker,
                           first && metaspace.scheme != "never" ? "" : " ");
      });
    } else {
      reject_type(step);
    }
  }
  if (!file.has("decoder")) {
    steps_.emplace_back(
        [](const std::string& token, bool first) { return first ? token : " " + token; });
  }
}

std::string TokenDecoder::operator()(std::string token, bool first) const {
  const size_t room = room_for(token);
  for (const auto& step : steps_) {
    token = step(token, first);
    check_growth(token.size(), room, "decoder");
  }
  if (first && strips_leading_space_ && token.starts_with(' ')) token.erase(0, 1);
  return token;
}

}  // namespace isoline::text
