#include "text/reply_grammar.h"

#include <fmt/format.h>

#include <set>

#include "base/strings.h"
#include "text/grammar/regex.h"

namespace isoline::text {

using grammar::Automaton;
using grammar::RuleId;

namespace {

RuleId add_call(grammar::Builder& builder, const CallFormat& format, const std::string& name,
                const Json& parameters, const grammar::JsonStyle& style) {
  if (!format.is_json() && name.find(format.end_of_name()) != name.npos)
    reject("comes with a name that this tool format cannot spell");
  const RuleId head =
      !format.is_numbered
          ? builder.literal(format.head(name))
          : builder.sequence(
                {builder.literal(fmt::format("{}{}:", format.open, name)),
                 builder.repeat(builder.character(grammar::CharSet::of("0123456789")), {1, 6}),
                 builder.literal(std::string(format.middle))});
  return builder.sequence({head,
                           grammar::add_json_schema(builder, parameters, style, format.arguments),
                           builder.literal(std::string(format.close))});
}

// What must not stand in prose unless a valid call follows.
Automaton find_triggers(const Tools& tools, grammar::Budget& budget) {
  const CallFormat& format = *tools.format;
  std::set<std::string> triggers;
  for (const auto& [name, parameters] : tools.parameters) triggers.insert(format.trigger(name));
  // These steer a model that would spell its call loosely.
  if (!format.marker().empty()) triggers.insert("\n" + format.marker());
  if (!format.other_open.empty()) triggers.insert(fmt::format("\n{}", format.other_open));
  return grammar::containing(std::vector(triggers.begin(), triggers.end()), budget);
}

// The texts in which only code holds a trigger. With `ends_in_prose`, a call may follow them.
Automaton free_text(const Automaton& triggers, bool ends_in_prose, grammar::Budget& budget) {
  using Key = std::pair<CodeSpans, uint32_t>;
  const uint32_t at_line_start =
      std::ranges::lower_bound(triggers.states[0].edges, '\n', {}, &Automaton::Edge::last)->target;
  return grammar::explore(Key{{}, at_line_start}, budget, [&](const Key& at, const auto& add_edge) {
    for (const Automaton::Edge& edge : triggers.states[at.second].edges) {
      char32_t first = edge.first;
      for (const char32_t limit :
           {U'\n' - 1, +U'\n', U'`' - 1, +U'`', U'~' - 1, +U'~', +edge.last}) {
        const char32_t last = std::min(limit, edge.last);
        if (last < first) continue;
        CodeSpans spans = at.first;
        spans.read(first);
        const uint32_t target = spans.in_code() ? 0 : edge.target;
        if (!triggers.states[target].accepting) add_edge(first, last, Key{spans, target});
        first = last + 1;
      }
    }
    return !ends_in_prose || !at.first.in_code();
  });
}

RuleId closed_by_answer(grammar::Builder& builder, RuleId thought, RuleId answer,
                        const ReasoningFormat& markers) {
  const RuleId gap = builder.literal(std::string(markers.is_harmony() ? "" : kThinkGap));
  return builder.sequence(
      {thought, builder.literal(std::string(markers.close)), builder.optional(gap), answer});
}

RuleId opened(grammar::Builder& builder, Reasoning reasoning, RuleId reasoned, RuleId answer,
              const ReasoningFormat& markers) {
  if (reasoning == Reasoning::kOpen) return reasoned;
  // The parser takes whatever follows the marker for reasoning, so it must not count as the answer.
  const RuleId open = builder.literal_with_cut(std::string(markers.open));
  return builder.choice({builder.sequence({open, reasoned}), answer});
}

// An answer, or calls after a preamble on the commentary channel.
RuleId add_harmony_messages(grammar::Builder& builder, RuleId calls, Reasoning reasoning,
                            const ReasoningFormat& markers) {
  const RuleId text = builder.text_without({std::string(markers.close)});
  const RuleId preamble = builder.sequence({builder.literal("<|channel|>commentary<|message|>"),
                                            text, builder.literal(std::string(markers.close))});
  return builder.choice({add_content(builder, reasoning, text, markers),
                         builder.sequence({builder.optional(preamble), calls})});
}

}  // namespace

RuleId add_calls(grammar::Builder& builder, const Tools& tools, bool single,
                 grammar::JsonStyle style, const StringGrammars& strings) {
  const CallFormat& format = *tools.format;
  style.any_order = true;
  style.tags = format.tags;
  std::vector<RuleId> calls;
  for (const auto& [name, parameters] : tools.parameters) {
    style.strings = strings.contains(name) ? strings.at(name).get() : nullptr;
    try {
      calls.push_back(add_call(builder, format, name, *parameters, style));
    } catch (const InputError& error) {
      reject("holds '{}', whose schema {}", name, error.what());
    }
  }
  const auto literal = [&](std::string_view text) { return builder.literal(std::string(text)); };
  const RuleId call = builder.choice(calls);
  const RuleId more = single || format.is_harmony
                          ? literal("")
                          : builder.repeat(builder.sequence({literal(format.separator), call}));
  // SentencePiece puts a space after a special token.
  const size_t marked = std::min(format.marker().size(), format.list_open.size());
  const bool may_space = marked > 0 && marked < format.list_open.size();
  return builder.sequence({literal(format.list_open.substr(0, marked)),
                           builder.repeat(literal(" "), {.most = may_space ? 1U : 0U}),
                           literal(format.list_open.substr(marked)), call, more,
                           literal(format.list_close)});
}

RuleId add_text_with_calls(grammar::Builder& builder, const Tools& tools, RuleId calls,
                           Reasoning reasoning, const ReasoningFormat& markers) {
  if (markers.is_harmony()) return add_harmony_messages(builder, calls, reasoning, markers);
  grammar::Budget& budget = builder.budget();
  const Automaton triggers = find_triggers(tools, budget);
  const auto text = [&](bool before_call) {
    return builder.text(free_text(triggers, before_call, budget));
  };
  return builder.choice({text(false), builder.sequence({text(true), calls})});
}

RuleId add_content(grammar::Builder& builder, Reasoning reasoning, RuleId content,
                   const ReasoningFormat& markers) {
  if (reasoning == Reasoning::kNone || !markers.is_harmony()) return content;
  return builder.sequence({builder.literal(std::string(markers.answer_open)), content});
}

RuleId add_reasoning(grammar::Builder& builder, Reasoning reasoning, RuleId answer,
                     const ReasoningFormat& markers) {
  if (reasoning == Reasoning::kNone) return answer;
  const RuleId thought = builder.text_without({std::string(markers.close)});
  return opened(builder, reasoning, closed_by_answer(builder, thought, answer, markers), answer,
                markers);
}

RuleId add_reasoning(grammar::Builder& builder, Reasoning reasoning, RuleId answer,
                     const Tools& tools, RuleId calls, const ReasoningFormat& markers) {
  if (reasoning == Reasoning::kNone || !tools.format->may_interrupt_reasoning())
    return add_reasoning(builder, reasoning, answer, markers);
  grammar::Budget& budget = builder.budget();
  const Automaton triggers = find_triggers(tools, budget);
  const Automaton closed = grammar::containing(std::array{std::string(markers.close)}, budget);
  const auto thought = [&](bool before_call) {
    return builder.text(subtract(free_text(triggers, before_call, budget), closed, budget));
  };
  const RuleId draft = builder.sequence({thought(true), calls});
  const RuleId late_close = builder.sequence(
      {builder.optional(builder.literal("\n")), builder.literal(std::string(markers.close))});
  const RuleId ending = builder.choice({closed_by_answer(builder, thought(false), answer, markers),
                                        builder.sequence({draft, builder.optional(late_close)})});
  return opened(builder, reasoning, builder.sequence({builder.repeat(draft), ending}), answer,
                markers);
}

}  // namespace isoline::text
