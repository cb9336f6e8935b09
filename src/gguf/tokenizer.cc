#include "gguf/tokenizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <unordered_map>

#include "base/json.h"
#include "base/strings.h"
#include "text/tokenizer/tiktoken.h"

namespace isoline::gguf {
namespace {

constexpr const char* kModelKey = "tokenizer.ggml.model";
constexpr const char* kSpace = "▁";  // SentencePiece's.
constexpr size_t kMaxTokenBytes = 1024;

enum TokenType : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused };

struct Tokens {
  explicit Tokens(const JsonFields& fields)
      : metadata(fields),
        texts(fields.list<std::string>("tokenizer.ggml.tokens")),
        types(fields.list<int64_t>("tokenizer.ggml.token_type")) {
    if (types.empty()) types.resize(texts.size(), kNormal);
    if (types.size() != texts.size())
      fields.reject("tokenizer.ggml.token_type", "must have a value for each token");
  }

  bool is_added(size_t id) const { return types[id] >= kUnknown && types[id] <= kUserDefined; }

  // `role` is such as "bos".
  std::optional<size_t> id_of(std::string_view role) const {
    const std::string key = fmt::format("tokenizer.ggml.{}_token_id", role);
    std::optional<size_t> id = metadata.get<size_t>(key);
    if (!id && metadata.get<std::string>(kModelKey) == "llama" && (role == "bos" || role == "eos"))
      id = role == "bos" ? 1 : 2;  // SentencePiece's own.
    if (id == UINT32_MAX) return std::nullopt;
    if (id >= texts.size()) metadata.reject(key, "is not in the vocabulary");
    return id;
  }

  std::vector<double> scores() const {
    const char* key = "tokenizer.ggml.scores";
    std::vector<double> all = metadata.list<double>(key);
    if (all.size() != texts.size() ||
        std::ranges::any_of(all, [](double score) { return std::isnan(score); }))
      metadata.reject(key, "must have a number for each token");
    return all;
  }

  const JsonFields& metadata;
  std::vector<std::string> texts;
  std::vector<int64_t> types;
};

// The file only names how text is cut into words. These are the rules of the publishers' own
// tokenizers.
struct PreTokenizer {
  std::vector<std::string> patterns;
  bool whole_words_first = false;
  bool adds_bos = false;  // Unless the file says.
  bool composes = false;  // To NFC.
};

const std::map<std::string, PreTokenizer>& pre_tokenizers() {
  static const auto kByName = [] {
    constexpr const char* kSpaces = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
    constexpr const char* kSuffix = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
    constexpr const char* kLead = R"([^\r\n\p{L}\p{N}]?)";
    const auto gpt4 = [&](const char* letters, const char* digits) {
      return fmt::format(R"({0}|{1}[{2}]+|{3}| ?[^\s{2}\p{{N}}]+[\r\n]*|{4})", kSuffix, kLead,
                         letters, digits, kSpaces);
    };
    const auto by_case = [&](const std::string& suffix, const char* digits) {
      return fmt::format(R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|{4}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{5})",
                         kLead, R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])",
                         R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])", suffix, digits, kSpaces);
    };
    const std::string gpt2 =
        R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
    const char* digit = R"(\p{N})";
    const char* digits = R"(\p{N}{1,3})";
    const std::string deepseek =
        fmt::format("{}|{}|{}", R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+)",
                    R"([^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*)", kSpaces);
    const std::string llama3 = gpt4(R"(\p{L})", digits);
    const std::string o200k = by_case(std::string(kSuffix) + "?", digits);

    std::map<std::string, PreTokenizer> all;
    const auto add = [&](std::initializer_list<const char*> names, const PreTokenizer& rule) {
      for (const char* name : names) all[name] = rule;
    };
    add({"gpt-2", "roberta-bpe"}, {{gpt2}});
    add({"modern-bert"}, {.patterns = {gpt2}, .composes = true});
    add({"smollm", "refact"}, {{digit, gpt2}});
    add({"llama-bpe", "llama3", "llama-v3"},
        {.patterns = {llama3}, .whole_words_first = true, .adds_bos = true});
    add({"dbrx", "smaug-bpe", "chatglm-bpe"}, {{llama3}});
    add({"glm4"}, {.patterns = {llama3}, .whole_words_first = true});
    add({"qwen2", "deepseek-r1-qwen"}, {.patterns = {gpt4(R"(\p{L})", digit)}, .composes = true});
    add({"qwen35"}, {.patterns = {gpt4(R"(\p{L}\p{M})", digit)}, .composes = true});
    add({"tekken", "pixtral"},
        {.patterns = {by_case("", digit)}, .whole_words_first = true, .adds_bos = true});
    add({"gpt-4o", "minimax-m2"}, {{o200k}});
    add({"deepseek-v3"}, {{digits, "[一-龥぀-ゟ゠-ヿ]+", deepseek}});
    add({"kimi-k2"}, {.patterns = {text::kimi_pattern()}, .whole_words_first = true});
    return all;
  }();
  return kByName;
}

const PreTokenizer& pre_tokenizer_of(const JsonFields& metadata) {
  const char* key = "tokenizer.ggml.pre";
  const auto name = metadata.get<std::string>(key);
  if (name && pre_tokenizers().contains(*name)) return pre_tokenizers().at(*name);
  std::vector<std::string_view> known;
  for (const auto& [each, rule] : pre_tokenizers()) known.push_back(each);
  metadata.reject(key, fmt::format("is {}, and must be one of {}; name the original model with "
                                   "--tokenizer",
                                   name ? "'" + *name + "'" : "missing", fmt::join(known, ", ")));
}

// Returns whether it adds a BOS token, unless the file says.
bool describe_byte_level(const JsonFields& metadata, Json& file) {
  const PreTokenizer& rule = pre_tokenizer_of(metadata);
  const Json bytes{{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", false}};
  Json steps = Json::array();
  for (const std::string& pattern : rule.patterns)
    steps.push_back(
        {{"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}});
  steps.push_back(bytes);
  file = {{"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", steps}}},
          {"decoder", bytes},
          {"model", {{"type", "BPE"}, {"ignore_merges", rule.whole_words_first}}}};
  if (metadata.get("tokenizer.ggml.normalizer.nfc", rule.composes))
    file["normalizer"] = {{"type", "NFC"}};
  return rule.adds_bos;
}

void describe_sentencepiece(const JsonFields& metadata, Json& file) {
  const auto replace = [](const char* from, const char* to) {
    return Json{{"type", "Replace"}, {"pattern", {{"String", from}}}, {"content", to}};
  };
  Json normalizers = Json::array({replace(" ", kSpace)});
  Json decoders =
      Json::array({replace(kSpace, " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}});
  if (metadata.get("tokenizer.ggml.add_space_prefix", true)) {
    normalizers.push_back({{"type", "Prepend"}, {"prepend", kSpace}});
    decoders.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1U}, {"stop", 0U}});
  }
  const char* key = "tokenizer.ggml.remove_extra_whitespaces";
  if (metadata.get(key, false)) metadata.reject(key, "is not supported");
  file = {{"normalizer", {{"type", "Sequence"}, {"normalizers", normalizers}}},
          {"decoder", {{"type", "Sequence"}, {"decoders", decoders}}},
          {"model", {{"type", "BPE"}, {"byte_fallback", true}}}};
}

void describe_unigram(const Tokens& tokens, Json& file) {
  const JsonFields& metadata = tokens.metadata;
  const char* key = "tokenizer.ggml.precompiled_charsmap";
  std::string charsmap;
  for (const int64_t byte : metadata.list<int64_t>(key)) charsmap += static_cast<char>(byte);
  const Json marks{{"type", "Metaspace"},
                   {"replacement", kSpace},
                   {"add_prefix_space", metadata.get("tokenizer.ggml.add_space_prefix", true)}};
  Json steps = Json::array({marks});
  if (metadata.get("tokenizer.ggml.remove_extra_whitespaces", false))
    steps.insert(steps.begin(), Json{{"type", "WhitespaceSplit"}});
  const std::vector<double> scores = tokens.scores();
  Json pieces = Json::array();
  for (size_t id = 0; id < scores.size(); ++id) {
    const bool is_used = tokens.types[id] != kUnused;
    pieces.push_back(Json::array({is_used ? tokens.texts[id] : "", is_used ? scores[id] : 0}));
  }
  const auto unknown = std::ranges::find(tokens.types, kUnknown) - tokens.types.begin();
  file = {{"normalizer", {{"type", "Precompiled"}, {"precompiled_charsmap", to_base64(charsmap)}}},
          {"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", steps}}},
          {"decoder", marks},
          {"model", {{"type", "Unigram"}, {"unk_id", static_cast<size_t>(unknown)}}}};
  file["model"]["vocab"] = std::move(pieces);
}

// SentencePiece joins the neighbours that make the token with the best score.
Json merges_by_score(const Tokens& tokens) {
  const std::vector<double> scores = tokens.scores();
  std::vector<size_t> ids;
  std::unordered_map<std::string_view, size_t> known;
  for (size_t id = 0; id < scores.size(); ++id) {
    if (tokens.types[id] != kNormal || tokens.texts[id].size() > kMaxTokenBytes) continue;
    ids.push_back(id);
    known.emplace(tokens.texts[id], id);
  }
  std::ranges::stable_sort(ids, std::greater(), [&](size_t id) { return scores[id]; });
  Json merges = Json::array();
  for (const size_t id : ids) {
    const std::string_view token = tokens.texts[id];
    for (size_t cut = 1; cut < token.size(); ++cut) {
      if (known.contains(token.substr(0, cut)) && known.contains(token.substr(cut)))
        merges.push_back(Json::array({token.substr(0, cut), token.substr(cut)}));
    }
  }
  return merges;
}

// An encoder's, which also puts a pair of texts together.
Json bert_post_processor(const Tokens& tokens, const char* type) {
  Json step{{"type", type}};
  for (const auto& [role, name] : {std::pair("bos", "cls"), {"eos", "sep"}}) {
    const std::optional<size_t> id = tokens.id_of(role);
    if (!id) tokens.metadata.reject(fmt::format("tokenizer.ggml.{}_token_id", role), "is missing");
    step[name] = Json::array({tokens.texts[*id], *id});
  }
  return step;
}

Json post_processor(const Tokens& tokens, bool usually_adds_bos) {
  const auto architecture = tokens.metadata.get<std::string>("general.architecture");
  if (architecture == "bert") return bert_post_processor(tokens, "RobertaProcessing");
  if (architecture == "modern-bert") return bert_post_processor(tokens, "BertProcessing");
  Json step{{"type", "TemplateProcessing"}, {"special_tokens", Json::object()}};
  const auto add = [&](const std::string& role, bool fallback) {
    const std::string key = fmt::format("tokenizer.ggml.add_{}_token", role);
    if (!tokens.metadata.get(key, fallback)) return;
    const std::optional<size_t> id = tokens.id_of(role);
    if (!id) tokens.metadata.reject(key, "is set, but there is no such token");
    step["single"].push_back({{"SpecialToken", {{"id", role}}}});
    step["special_tokens"][role] = {{"ids", Json::array({*id})}};
  };
  add("bos", usually_adds_bos);
  step["single"].push_back({{"Sequence", {{"id", "A"}}}});
  add("eos", false);
  return step;
}

}  // namespace

bool has_tokenizer(const JsonFields& metadata) {
  const auto model = metadata.get<std::string>(kModelKey, "none");
  return model != "none" && model != "no_vocab";
}

bool has_word_pieces(const JsonFields& metadata) {
  return metadata.get<std::string>(kModelKey) == "bert";
}

// The file marks the pieces that start a word, and BERT those that go on.
std::string vocabulary_file(const JsonFields& metadata) {
  const Tokens tokens(metadata);
  std::string lines;
  for (std::string text : tokens.texts) {
    if (text.find('\n') != text.npos) metadata.reject("tokenizer.ggml.tokens", "has a line break");
    if (text.starts_with(kSpace)) {
      text.erase(0, std::string_view(kSpace).size());
    } else if (!text.starts_with('[') || !text.ends_with(']') || text.size() < 3) {
      text.insert(0, "##");
    }
    lines += text + '\n';
  }
  return lines;
}

Json tokenizer_file(const JsonFields& metadata) {
  const Tokens tokens(metadata);
  const auto model = metadata.require<std::string>(kModelKey);
  Json file;
  bool adds_bos = true;
  if (model == "gpt2") {
    adds_bos = describe_byte_level(metadata, file);
  } else if (model == "llama" || model == "gemma4") {
    describe_sentencepiece(metadata, file);
  } else if (model == "t5") {
    describe_unigram(tokens, file);
  } else {
    metadata.reject(kModelKey,
                    fmt::format("is '{}', and must be bert, gemma4, gpt2, llama or t5; name the "
                                "original model with --tokenizer",
                                model));
  }
  file["post_processor"] = post_processor(tokens, adds_bos);

  // Phi-3's special tokens swallow the white space after them, which its file does not say.
  const bool strips =
      model == "llama" && metadata.get<std::string>("general.architecture") == "phi3";
  Json vocabulary = Json::object();
  Json added = Json::array();
  std::set<std::string_view> seen;
  for (size_t id = 0; id < tokens.texts.size(); ++id) {
    const std::string& text = tokens.texts[id];
    if (tokens.types[id] == kUnused || text.empty() || !seen.insert(text).second) continue;
    append_member(vocabulary, text, id);
    if (!tokens.is_added(id)) continue;
    added.push_back(
        {{"id", id},
         {"content", text},
         {"special", tokens.types[id] != kUserDefined},
         {"normalized", false},
         {"rstrip", strips && text != "<s>" && text != "<unk>" && text != "<|endoftext|>"}});
  }
  file["added_tokens"] = std::move(added);
  if (model == "t5") return file;
  file["model"]["vocab"] = std::move(vocabulary);
  file["model"]["merges"] = model == "llama"
                                ? merges_by_score(tokens)
                                : Json(metadata.list<std::string>("tokenizer.ggml.merges"));
  return file;
}

Json tokenizer_config(const JsonFields& metadata) {
  const Tokens tokens(metadata);
  Json config = Json::object();
  if (has_word_pieces(metadata)) {
    // Older files do not say, but an uncased vocabulary has no capitals.
    const bool is_cased = std::ranges::count(tokens.texts, std::string(kSpace) + "A") > 0;
    config["do_lower_case"] = metadata.get("tokenizer.ggml.normalizer.lowercase", !is_cased);
    if (const auto strips = metadata.get<bool>("tokenizer.ggml.normalizer.strip_accents"))
      config["strip_accents"] = *strips;
    return config;
  }
  for (const auto& [role, name] : {std::pair("bos", "bos_token"),
                                   {"eos", "eos_token"},
                                   {"unknown", "unk_token"},
                                   {"padding", "pad_token"}}) {
    if (const auto id = tokens.id_of(role)) config[name] = tokens.texts[*id];
  }
  return config;
}

std::vector<size_t> end_tokens(const JsonFields& metadata) {
  const Tokens tokens(metadata);
  std::set<std::string_view> texts{"<|eot_id|>",
                                   "<|eom_id|>",
                                   "<|end_of_text|>",
                                   "<|im_end|>",
                                   "<|endoftext|>",
                                   "<|return|>",
                                   "<|call|>",
                                   "<end_of_turn>",
                                   "<end_of_utterance>",
                                   "<eos>",
                                   "<turn|>",
                                   "<|tool_response>",
                                   "[EOS]",
                                   "[EOT]",
                                   "[e~[",
                                   "<｜end▁of▁sentence｜>"};
  // In Harmony it only ends one message of a reply.
  if (std::ranges::count(tokens.texts, "<|return|>") == 0) texts.insert("<|end|>");
  std::vector<size_t> ids;
  const auto add = [&](std::optional<size_t> id) {
    if (id && std::ranges::count(ids, *id) == 0) ids.push_back(*id);
  };
  for (const char* role : {"eos", "eot", "eom"}) add(tokens.id_of(role));
  for (size_t id = 0; id < tokens.texts.size(); ++id) {
    if (tokens.is_added(id) && texts.contains(tokens.texts[id])) add(id);
  }
  return ids;
}

}  // namespace isoline::gguf
