#include "api/requests/tool_offer.h"

#include <fmt/core.h>

#include "api/requests/conversation.h"
#include "base/json.h"
#include "base/strings.h"
#include "text/grammar/ebnf.h"
#include "text/grammar/regex.h"

namespace isoline::api {
namespace {

bool is_custom(const JsonFields& tool) {
  const auto type = tool.get<std::string>("type", "function");
  if (type != "function" && type != "custom") tool.reject("type", "must be function or custom");
  return type == "custom";
}

JsonFields definition_of(const JsonFields& tool) {
  return tool.require<JsonFields>(is_custom(tool) ? "custom" : "function");
}

std::optional<JsonFields> grammar_of(const JsonFields& custom) {
  const auto format = custom.get<JsonFields>("format");
  if (!format || format->get<std::string>("type", "text") == "text") return std::nullopt;
  return format->get("grammar", *format);  // Only chat completions nest it.
}

std::shared_ptr<const grammar::Grammar> compile_grammar(const JsonFields& given,
                                                        grammar::Budget& budget) {
  const auto syntax = given.require<std::string>("syntax");
  if (syntax != "lark" && syntax != "regex") given.reject("syntax", "must be lark or regex");
  const auto definition = given.require<std::string>("definition");
  try {
    grammar::Builder builder;
    auto compiled = builder.finish(
        syntax == "lark" ? grammar::add_ebnf(builder, definition)
                         : builder.text(grammar::compile_regex(definition, grammar::Match::kWhole,
                                                               builder.budget())));
    budget.spend(builder.budget().spent());
    return compiled;
  } catch (const InputError& error) {
    given.reject("definition", error.what());
  }
}

Json custom_parameters() {
  return {{"type", "object"},
          {"properties", {{kCustomInput, {{"type", "string"}}}}},
          {"required", Json::array({kCustomInput})}};
}

std::string name_of(const JsonFields& definition) {
  auto name = definition.require<std::string>("name");
  if (name.empty() || name.size() > text::kMaxToolNameBytes ||
      name.find_first_of("<>\n") != name.npos || trim(name) != name) {
    definition.reject(
        "name", fmt::format("must be 1 to {} bytes, without angle brackets or outer white space",
                            text::kMaxToolNameBytes));
  }
  return name;
}

struct ToolChoice {
  std::string mode;  // none, auto, required or named.
  std::optional<std::set<std::string>> allowed;
};

ToolChoice read_tool_choice(const JsonFields& body) {
  const Json* choice = body.find("tool_choice");
  if (choice == nullptr) return {"auto"};
  if (*choice == "none" || *choice == "auto" || *choice == "required") return {*choice};
  if (!choice->is_object())
    body.reject("tool_choice", "must be none, auto, required, or an object that names a function");

  const auto object = body.require<JsonFields>("tool_choice");
  const auto subset = object.get<JsonFields>("allowed_tools");
  if (!subset) return {"named", {{definition_of(object).require<std::string>("name")}}};
  ToolChoice result{subset->require<std::string>("mode"), std::set<std::string>()};
  if (result.mode != "auto" && result.mode != "required")
    subset->reject("mode", "must be auto or required");
  for (const JsonFields& tool : subset->list<JsonFields>("tools"))
    result.allowed->insert(definition_of(tool).require<std::string>("name"));
  if (result.allowed->empty() && result.mode == "auto") result.mode = "none";
  return result;
}

}  // namespace

std::optional<ToolOffer> read_tool_offer(const JsonFields& body, const Settings& settings,
                                         const text::CallFormat* format) {
  const bool has_tools = find_objects(body, "tools") != nullptr;
  const auto [mode, allowed] = read_tool_choice(body);
  ToolOffer offer{.required = mode != "auto", .named = mode == "named"};
  if (mode == "none" || (!has_tools && !offer.required)) return std::nullopt;
  if (!offer.required && !settings.enable_auto_tool_choice)
    body.reject("tool_choice", "is \"auto\", which --no-enable-auto-tool-choice refuses");
  if (!offer.required && format == nullptr) {
    body.reject("tool_choice",
                "is \"auto\", but the chat template writes calls in no format that is known; "
                "name one with --tool-call-parser");
  }
  offer.tools.format = offer.enforced.format = format ? format : &text::call_format(kPlainCalls);
  offer.needs_grammar = offer.required || allowed;

  const std::vector<JsonFields> tools = body.list<JsonFields>("tools");
  if (tools.size() > kMaxTools) body.reject("tools", fmt::format("lists more than {}", kMaxTools));
  grammar::Budget budget(grammar::kCompileSteps);
  for (const JsonFields& tool : tools) {
    const JsonFields definition = definition_of(tool);
    const std::string name = name_of(definition);
    if (allowed && !allowed->contains(name)) continue;
    Json parameters = definition.get("parameters", JsonFields(Json::object(), "")).json();
    if (parameters.empty()) parameters = {{"properties", Json::object()}};
    if (is_custom(tool)) {
      parameters = custom_parameters();
      offer.custom.insert(name);
      if (const auto given = grammar_of(definition))
        offer.grammars[name] = compile_grammar(*given, budget);
    }
    const bool strict = definition.get("strict", false) || settings.strict_tools || is_custom(tool);
    offer.needs_grammar = offer.needs_grammar || strict;
    const auto schema = offer.tools.parameters[name] =
        std::make_shared<const Json>(std::move(parameters));
    offer.enforced.parameters[name] =
        strict || offer.required ? schema : std::make_shared<const Json>(Json::object());
  }
  if (offer.tools.parameters.empty() ||
      (allowed && allowed->size() > offer.tools.parameters.size()))
    body.reject("tool_choice", "asks for a tool that 'tools' does not list");
  return offer;
}

Json tools_as_functions(const JsonFields& body) {
  if (find_objects(body, "tools") == nullptr) return nullptr;
  Json functions = Json::array();
  for (const JsonFields& tool : body.list<JsonFields>("tools")) {
    if (tool.json().value("type", Json()) != "custom") {
      functions.push_back(tool.json());
      continue;
    }
    const JsonFields custom = definition_of(tool);
    auto description = custom.get<std::string>("description", "");
    if (const auto given = grammar_of(custom)) {
      description += fmt::format("\n\nThe {} must match this grammar:\n{}", kCustomInput,
                                 given->require<std::string>("definition"));
    }
    const Json function = {{"name", custom.require<std::string>("name")},
                           {"description", trim(description)},
                           {"parameters", custom_parameters()}};
    functions.push_back({{"type", "function"}, {"function", function}});
  }
  return functions;
}

std::string custom_input(const std::string& arguments) {
  constexpr size_t kLongestEscape = 12;
  for (size_t cut = 0; cut <= std::min(kLongestEscape, arguments.size()); ++cut) {
    for (const char* ending : {"", "}", "\"}"}) {
      const Json value =
          Json::parse(arguments.substr(0, arguments.size() - cut) + ending, nullptr, false);
      if (value.contains(kCustomInput) && value[kCustomInput].is_string())
        return value[kCustomInput];
    }
  }
  return {};
}

}  // namespace isoline::api
