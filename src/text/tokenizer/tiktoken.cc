#include "text/tokenizer/tiktoken.h"

#include <fmt/core.h>

#include <unordered_set>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "text/tokenizer/byte_level.h"

namespace isoline::text {
namespace {

constexpr size_t kMaxTiktokenBytes = 1024;  // Of one token.

// Each line is a token in base64, and its rank.
std::vector<std::string> read_ranked_tokens(const Files& files) {
  const std::string text = files.read_text(kTiktokenFile);
  std::vector<std::string> tokens;
  for (const std::string_view line : split(text, "\r\n")) {
    const auto words = split(line, " ");
    const bool fits = words.size() == 2 && words[0].size() <= kMaxTiktokenBytes * 4 / 3 &&
                      parse_number<size_t>(words[1]) == tokens.size();
    const std::string bytes = fits ? from_base64(words[0]).value_or("") : "";
    if (bytes.empty())
      fail("{}: line {} is not a token in base64 and the next rank", files.path_of(kTiktokenFile),
           tokens.size() + 1);
    tokens.push_back(bytes);
  }
  return tokens;
}

}  // namespace

std::string kimi_pattern() {
  return fmt::format(
      R"(\p{{Han}}+|{0}{1}*{2}+{3}|{0}{1}+{2}*{3}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
      R"([^\r\n\p{L}\p{N}]?)", R"((?:(?!\p{Han})[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]))",
      R"((?:(?!\p{Han})[\p{Ll}\p{Lm}\p{Lo}\p{M}]))", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?");
}

JsonFields read_tiktoken_file(const Files& files, const JsonFields& config) {
  // The pattern is in the checkpoint's Python code, so it is known only for this class.
  if (config.get<std::string>("tokenizer_class") != "TikTokenTokenizer")
    config.reject("tokenizer_class", "needs a tokenizer.json");
  const std::vector<std::string> tokens = read_ranked_tokens(files);
  const std::unordered_set<std::string_view> known(tokens.begin(), tokens.end());
  Json vocabulary = Json::object();
  Json merges = Json::array();
  for (size_t rank = 0; rank < tokens.size(); ++rank) {
    const std::string_view token = tokens[rank];
    append_member(vocabulary, spell_bytes(token), rank);
    for (size_t cut = 1; cut < token.size(); ++cut) {
      if (known.contains(token.substr(0, cut)) && known.contains(token.substr(cut)))
        merges.push_back(spell_bytes(token.substr(0, cut)) + " " + spell_bytes(token.substr(cut)));
    }
  }
  const Json words = {
      {"type", "Split"}, {"pattern", {{"Regex", kimi_pattern()}}}, {"behavior", "Isolated"}};
  const Json bytes = {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", false}};
  Json file = {
      {"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", Json::array({words, bytes})}}},
      {"decoder", bytes},
      {"model", {{"type", "BPE"}, {"ignore_merges", true}}}};
  file["model"]["vocab"] = std::move(vocabulary);
  file["model"]["merges"] = std::move(merges);
  return {std::move(file), files.path_of(kTiktokenFile)};
}

}  // namespace isoline::text
