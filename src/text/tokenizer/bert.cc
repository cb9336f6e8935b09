#include "text/tokenizer/bert.h"

#include <algorithm>
#include <map>

#include "base/json.h"
#include "text/tokenizer/bert_tables.h"
#include "text/tokenizer/tiktoken.h"
#include "text/unicode.h"

namespace isoline::text {
namespace {

constexpr auto kChinese = std::to_array<CodeRange>({{0x3400, 0x4DBF},
                                                    {0x4E00, 0x9FFF},
                                                    {0xF900, 0xFAFF},
                                                    {0x20000, 0x2A6DF},
                                                    {0x2A700, 0x2B81F},
                                                    {0x2B920, 0x2CEAF},
                                                    {0x2F800, 0x2FA1F}});

bool is_among(std::span<const CodeRange> ranges, char32_t code) {
  const auto range = std::ranges::lower_bound(ranges, code, {}, &CodeRange::last);
  return range != ranges.end() && range->first <= code;
}

// With the letters of Unicode 16 and 17, which utf8proc may not know.
std::string lowered(char32_t code, std::string_view bytes) {
  if (code == 0xA7CB) return "ɤ";
  if (code == 0xA7DC) return "ƛ";
  if (code >= 0x10D50 && code <= 0x10D65) return to_utf8(code + 0x20);
  if (code >= 0x16EA0 && code <= 0x16EB8) return to_utf8(code + 0x1B);
  constexpr std::u32string_view kBeforeTheirOwn = U"\u1C89\uA7CC\uA7CE\uA7D2\uA7D4\uA7DA";
  return kBeforeTheirOwn.find(code) != kBeforeTheirOwn.npos ? to_utf8(code + 1) : to_lower(bytes);
}

// write(code, bytes, out) appends what becomes of each character.
template <typename Write>
std::string rewritten(std::string_view text, const Write& write) {
  std::string out;
  while (!text.empty()) {
    const Character first = first_character(text);
    write(first.code, text.substr(0, first.size), out);
    text.remove_prefix(first.size);
  }
  return out;
}

Json file_for_vocabulary(const Files& files, const JsonFields& config) {
  const auto kind = config.get<std::string>("tokenizer_class", "BertTokenizer");
  if (!kind.starts_with("BertTokenizer") && !kind.starts_with("DistilBertTokenizer"))
    config.reject("tokenizer_class", "needs a tokenizer.json");

  std::map<std::string, size_t> ids;
  const std::string lines = files.read_text("vocab.txt");
  for (size_t start = 0, id = 0; start < lines.size(); ++id) {
    const size_t end = std::min(lines.find('\n', start), lines.size());
    const bool has_return = end > start && lines[end - 1] == '\r';
    ids[lines.substr(start, end - start - (has_return ? 1 : 0))] = id;
    start = end + 1;
  }
  Json file = {{"normalizer", {{"type", "BertNormalizer"}}},
               {"pre_tokenizer", {{"type", "BertPreTokenizer"}}},
               {"post_processor", {{"type", "BertProcessing"}}},
               {"decoder", {{"type", "WordPiece"}}},
               {"model", {{"type", "WordPiece"}, {"vocab", Json::object()}}}};
  for (const auto& [token, id] : ids) append_member(file["model"]["vocab"], token, id);
  for (const std::string name : {"unk", "sep", "pad", "cls", "mask"}) {
    const std::string key = name + "_token";
    const Json* given = config.find(key);
    const auto token = given != nullptr && given->is_object()
                           ? config.require<JsonFields>(key).require<std::string>("content")
                           : config.get(key, "[" + to_upper(name) + "]");
    if (!ids.contains(token)) config.reject(key, "is not in vocab.txt");
    file["added_tokens"].push_back({{"id", ids[token]}, {"content", token}, {"special", true}});
    file["post_processor"][name] = Json::array({token, ids[token]});
    if (name == "unk") file["model"][key] = token;
  }
  return file;
}

}  // namespace

BertNormalizer::BertNormalizer(const JsonFields& step)
    : cleans(step.get("clean_text", true)),
      parts_chinese(step.get("handle_chinese_chars", true)),
      lowercases(step.get("lowercase", true)),
      strips_accents(step.get("strip_accents", lowercases)) {}

std::string BertNormalizer::operator()(std::string_view text) const {
  std::string result =
      rewritten(text, [&](char32_t code, std::string_view bytes, std::string& out) {
        if (cleans && is_among(kBertControls, code)) return;
        const char* gap = parts_chinese && code > 0xFF && is_among(kChinese, code) ? " " : "";
        out.append(gap).append(cleans && is_white_space(code) ? " " : bytes).append(gap);
      });
  if (strips_accents) result = normalize(result, NormalForm::kNfd);
  return rewritten(result, [&](char32_t code, std::string_view bytes, std::string& out) {
    if (strips_accents && code > 0xFF && is_among(kBertAccents, code)) return;
    lowercases ? out.append(lowered(code, bytes)) : out.append(bytes);
  });
}

void split_words(bool at_punctuation, std::string_view text,
                 const std::function<void(std::string_view)>& sink) {
  size_t start = 0;
  for (size_t at = 0; at < text.size();) {
    const Character next = first_character(text.substr(at));
    const bool is_mark = at_punctuation && is_among(kBertPunctuation, next.code);
    if (is_mark || is_white_space(next.code)) {
      if (at > start) sink(text.substr(start, at - start));
      if (is_mark) sink(text.substr(at, next.size));
      start = at + next.size;
    }
    at += next.size;
  }
  if (start < text.size()) sink(text.substr(start));
}

JsonFields read_tokenizer_file(const Files& files) {
  const JsonFields config = files.read_json_if_present("tokenizer_config.json");
  if (!files.has("tokenizer.json") && files.has(kTiktokenFile))
    return read_tiktoken_file(files, config);
  JsonFields file =
      files.has("tokenizer.json") || !files.has("vocab.txt")
          ? files.read_json("tokenizer.json")
          : JsonFields(file_for_vocabulary(files, config), files.path_of("vocab.txt"));
  const Json* given = file.find("normalizer");
  if (given == nullptr || !given->is_object() || given->value("type", Json()) != "BertNormalizer" ||
      config.get<std::string>("tokenizer_class", "Bert").find("Bert") == std::string::npos) {
    return file;
  }
  Json normalizer = *given;
  for (const auto& [from, to] : {std::pair("do_lower_case", "lowercase"),
                                 {"strip_accents", "strip_accents"},
                                 {"tokenize_chinese_chars", "handle_chinese_chars"}}) {
    if (const auto is_on = config.get<bool>(from)) normalizer[to] = *is_on;
  }
  return normalizer == *given ? file : file.with("normalizer", std::move(normalizer));
}

}  // namespace isoline::text
