#include "text/grammar/structural_tag.h"

#include <algorithm>

#include "base/json.h"
#include "text/grammar/ebnf.h"
#include "text/grammar/regex.h"

namespace isoline::grammar {
namespace {

using Words = std::vector<std::string>;

class TagCompiler {
 public:
  TagCompiler(Builder& builder, const JsonStyle& style) : builder_(builder), style_(style) {}

  // Free text inside must not hold `endings`, which close the tag around it.
  RuleId format(const JsonFields& node, const Words& endings) {
    const auto type = node.require<std::string>("type");
    const auto content = [&] { return format(node.require<JsonFields>("content"), endings); };
    if (type == "const_string") return builder_.literal(node.require<std::string>("value"));
    if (type == "any_text") return builder_.text_without(joined(endings, words(node, "excludes")));
    if (type == "grammar") return add_ebnf(builder_, node.require<std::string>("grammar"));
    if (type == "regex") {
      return builder_.text(
          compile_regex(node.require<std::string>("pattern"), Match::kWhole, builder_.budget()));
    }
    if (type == "json_schema" || type == "qwen_xml_parameter") {
      const auto style =
          node.get<std::string>("style", type == "json_schema" ? "json" : "qwen_xml");
      if (style != "json" && style != "qwen_xml") node.reject("style", "is not supported");
      return schema(node, "json_schema",
                    style == "json" ? Notation::kValue : Notation::kParameters);
    }
    if (type == "sequence" || type == "or") {
      std::vector<RuleId> parts;
      for (const JsonFields& element : objects(node, "elements")) {
        parts.push_back(format(element, endings));
      }
      return type == "or" ? builder_.choice(parts) : builder_.sequence(parts);
    }
    if (type == "optional") return builder_.optional(content());
    if (type == "star") return builder_.repeat(content());
    if (type == "plus") return builder_.repeat(content(), {.least = 1});
    if (type == "tag") return tag(node);
    if (type == "triggered_tags") return triggered(node, "tags", endings);
    if (type == "tags_with_separator") return separated(node);
    node.reject("type", "is not supported");
  }

  RuleId triggered(const JsonFields& node, const char* key, const Words& endings) {
    const Words triggers = words(node, "triggers");
    for (const JsonFields& listed : objects(node, key)) {
      const auto begin = listed.require<std::string>("begin");
      builder_.budget().spend(triggers.size() * (1 + begin.size() / 256));
      const auto opens = [&](const std::string& trigger) { return begin.starts_with(trigger); };
      if (std::ranges::none_of(triggers, opens)) listed.reject("begin", "starts with no trigger");
    }
    const RuleId any_tag = tags(node, key);
    const RuleId text =
        builder_.text_without(joined(joined(triggers, endings), words(node, "excludes")));
    const bool needs_one = node.get("at_least_one", false);
    if (node.get("stop_after_first", false)) {
      return needs_one ? any_tag : builder_.sequence({text, builder_.optional(any_tag)});
    }
    const RuleId rest =
        builder_.repeat(builder_.sequence({any_tag, text}), {.least = needs_one ? 1U : 0U});
    return needs_one ? rest : builder_.sequence({text, rest});
  }

 private:
  // Each comes with a copy of its path, which may be long.
  std::vector<JsonFields> objects(const JsonFields& node, const char* key) {
    if (const Json* listed = node.find(key)) builder_.budget().spend(64 * listed->size());
    return node.list<JsonFields>(key);
  }

  static Words words(const JsonFields& node, const char* key) {
    Words listed = node.list<std::string>(key);
    std::erase(listed, "");
    return listed;
  }

  static Words joined(Words first, const Words& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
  }

  RuleId schema(const JsonFields& node, const char* key, Notation notation) {
    if (!node.has(key)) node.reject(key, "is missing");
    return add_json_schema(builder_, *node.find(key), style_, notation);
  }

  RuleId tag(const JsonFields& node) {
    std::vector<RuleId> ends;
    for (const std::string& end : node.list<std::string>("end"))
      ends.push_back(builder_.literal(end));
    if (ends.empty()) node.reject("end", "is missing");
    const RuleId content = node.has("content")
                               ? format(node.require<JsonFields>("content"), words(node, "end"))
                               : schema(node, "schema", Notation::kValue);
    return builder_.sequence(
        {builder_.literal(node.require<std::string>("begin")), content, builder_.choice(ends)});
  }

  RuleId tags(const JsonFields& node, const char* key) {
    std::vector<RuleId> rules;
    for (const JsonFields& listed : objects(node, key)) rules.push_back(tag(listed));
    return builder_.choice(rules);
  }

  RuleId separated(const JsonFields& node) {
    RuleId rule = tags(node, "tags");
    if (!node.get("stop_after_first", false)) {
      const RuleId separator = builder_.literal(node.require<std::string>("separator"));
      rule = builder_.sequence({rule, builder_.repeat(builder_.sequence({separator, rule}))});
    }
    return node.get("at_least_one", false) ? rule : builder_.optional(rule);
  }

  Builder& builder_;
  const JsonStyle& style_;
};

}  // namespace

RuleId add_structural_tag(Builder& builder, const JsonFields& tag, const JsonStyle& style) {
  TagCompiler compiler(builder, style);
  if (tag.has("structures")) return compiler.triggered(tag, "structures", {});
  return compiler.format(tag.require<JsonFields>("format"), {});
}

}  // namespace isoline::grammar
