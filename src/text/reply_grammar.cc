#include "text/reply_grammar.h"

#include "base/json.h"

namespace isoline::text {

using grammar::RuleId;

namespace {

RuleId add_call(grammar::Builder& builder, CallSyntax syntax, const std::string& name,
                const Json& parameters, const grammar::JsonStyle& style) {
  const auto between = [&](const std::string& before, grammar::Notation notation,
                           const std::string& after) {
    return builder.sequence({builder.literal(before),
                             grammar::add_json_schema(builder, parameters, style, notation),
                             builder.literal(after)});
  };
  if (syntax == CallSyntax::kQwenXml) {
    return between(fmt::format("{}\n<function={}>\n", kCallOpen, name),
                   grammar::Notation::kParameters, fmt::format("</function>\n{}", kCallClose));
  }
  if (syntax == CallSyntax::kHermes) {
    return between(fmt::format("{}\n{{\"name\": {}, \"arguments\": ", kCallOpen, to_text(name)),
                   grammar::Notation::kObject, fmt::format("}}\n{}", kCallClose));
  }
  return between(fmt::format(R"({{"name": {}, "parameters": )", to_text(name)),
                 grammar::Notation::kObject, "}");
}

}  // namespace

RuleId add_calls(grammar::Builder& builder, const Tools& tools, bool single,
                 const grammar::JsonStyle& style) {
  std::vector<RuleId> calls;
  for (const auto& [name, parameters] : tools.parameters) {
    try {
      calls.push_back(add_call(builder, tools.syntax, name, *parameters, style));
    } catch (const InputError& error) {
      reject("holds '{}', whose schema {}", name, error.what());
    }
  }
  const RuleId call = builder.choice(calls);
  if (single) return call;
  const RuleId separator = builder.literal(tools.has_tags() ? "\n" : "; ");
  return builder.sequence({call, builder.repeat(builder.sequence({separator, call}))});
}

RuleId add_text_with_calls(grammar::Builder& builder, const Tools& tools, RuleId calls) {
  std::vector<std::string> openings{std::string(tools.has_tags() ? kCallOpen : R"("name")")};
  if (tools.syntax == CallSyntax::kQwenXml) openings.emplace_back(kFunctionOpen);
  return builder.sequence({builder.text_without(openings), builder.optional(calls)});
}

RuleId add_reasoning(grammar::Builder& builder, Reasoning reasoning, RuleId answer,
                     std::optional<RuleId> calls) {
  if (reasoning == Reasoning::kNone) return answer;
  std::vector<std::string> endings{std::string(kThinkClose)};
  std::vector<RuleId> sequels{
      builder.sequence({builder.literal(fmt::format("{}{}", kThinkClose, kThinkGap)), answer})};
  if (calls) {
    endings.emplace_back(kCallOpen);
    const RuleId late_close = builder.literal(fmt::format("\n{}", kThinkClose));
    sequels.push_back(builder.sequence({*calls, builder.optional(late_close)}));
  }
  const RuleId thought = builder.sequence({builder.text_without(endings), builder.choice(sequels)});
  if (reasoning == Reasoning::kOpen) return thought;
  return builder.choice(
      {builder.sequence({builder.literal(std::string(kThinkOpen)), thought}), answer});
}

}  // namespace isoline::text
