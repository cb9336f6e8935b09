#include "text/template_probe.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"

namespace isoline::text {
namespace {

constexpr std::array kEfforts{"none", "minimal", "low", "medium", "high", "xhigh", "max"};
constexpr const char* kOffered = "probe_offered";
constexpr const char* kCalled = "probe_called";
constexpr const char* kPassed = "probe_passed";

// Each message says "probe" and its place.
Json conversation(std::initializer_list<const char*> roles) {
  Json messages = Json::array();
  for (const char* role : roles)
    messages.push_back({{"role", role}, {"content", fmt::format("probe{}", messages.size())}});
  return messages;
}

bool holds_in_order(std::string_view prompt, size_t messages) {
  size_t at = 0;
  for (size_t i = 0; i < messages && at != prompt.npos; ++i)
    at = prompt.find(fmt::format("probe{}", i), at);
  return at != prompt.npos;
}

}  // namespace

std::string TemplateProbe::render(const Json& messages, bool with_tools,
                                  const Json* variables) const {
  static const Json kTools = Json::parse(fmt::format(
      R"([{{"type": "function", "function": {{"name": "{}", "description": "A tool.",
           "parameters": {{"type": "object", "required": ["key"], "properties":
             {{"key": {{"type": "string", "description": "A key."}}}}}}}}}}])",
      kOffered));
  try {
    return template_.render({.messages = &messages,
                             .tools = with_tools ? &kTools : nullptr,
                             .variables = variables != nullptr ? variables : &variables_});
  } catch (const InputError&) {
    return {};
  }
}

bool TemplateProbe::takes_system_message() const {
  return render(conversation({"system", "user"})).find("probe0") != std::string::npos ||
         render(conversation({"user"})).empty();
}

bool TemplateProbe::keeps_late_system_messages() const {
  return std::ranges::all_of(
      std::array{conversation({"system", "user", "system"}),
                 conversation({"system", "user", "assistant", "system", "user"})},
      [&](const Json& messages) { return holds_in_order(render(messages), messages.size()); });
}

bool TemplateProbe::shows_tools(bool after_system_message) const {
  const Json messages =
      after_system_message ? conversation({"system", "user"}) : conversation({"user"});
  const std::string prompt = render(messages, true);
  // One that refuses them says so for itself.
  return prompt.find(kOffered) != prompt.npos || (prompt.empty() && !render(messages).empty());
}

std::string TemplateProbe::render_calls(size_t count, bool as_text) const {
  Json messages = conversation({"user", "assistant"});
  messages[1]["content"] = "";
  for (size_t i = 0; i < count; ++i) {
    const std::string id = fmt::format("{:09}", i);
    const Json arguments = {{"key", kPassed}};
    const Json function = {{"name", kCalled},
                           {"arguments", as_text ? Json(to_text(arguments)) : arguments}};
    messages[1]["tool_calls"].push_back({{"id", id}, {"type", "function"}, {"function", function}});
    messages.push_back({{"role", "tool"}, {"content", "result"}, {"tool_call_id", id}});
  }
  return render(messages, true);
}

bool TemplateProbe::takes_arguments_as_text() const {
  return render_calls(1, false).empty() && !render_calls(1, true).empty();
}

bool TemplateProbe::shows_calls(size_t count) const {
  const std::string prompt = render_calls(count, takes_arguments_as_text());
  const auto occurrences = [&](const char* word) {
    size_t found = 0;
    for (size_t at = prompt.find(word); at != prompt.npos; at = prompt.find(word, at + 1)) ++found;
    return found;
  };
  // Kimi's template shows a call's name only as a part of its id.
  return std::max(occurrences(kCalled), occurrences(kPassed)) >= count;
}

const ReasoningFormat& TemplateProbe::reasoning_format() const {
  for (const ReasoningFormat& format : kReasoningFormats) {
    if (template_.mentions(std::string(trim(format.open)))) return format;
  }
  return kThinkTags;
}

const CallFormat* TemplateProbe::call_format() const {
  if (reasoning_format().is_harmony()) return &text::call_format("openai");
  const std::string exact = render_calls(1, takes_arguments_as_text());
  const std::string prompt = without_spaces(exact);
  const bool has_call = prompt.find(kCalled) != prompt.npos;
  const auto shows = [&](std::string_view text) {
    return prompt.find(without_spaces(text)) != prompt.npos;
  };
  const CallFormat* alike = nullptr;  // But for its white space.
  for (const CallFormat& format : kCallFormats) {
    std::string marker = format.marker();
    if (marker.ends_with(">[")) marker.pop_back();
    if (!has_call && !marker.empty() && shows(marker)) return &format;
    const std::string head = std::string(format.list_open) + format.head(kCalled);
    const std::string_view first_key =
        format.arguments == grammar::Notation::kParameters ? format.tags.key_open : "";
    if (exact.find(head + std::string(first_key)) != exact.npos) return &format;
    if (alike != nullptr) continue;
    if (shows(head + std::string(first_key)) ||
        (!format.id_marker.empty() && shows(format.opening() + kCalled)))
      alike = &format;
  }
  if (alike != nullptr) return alike;
  // A template that knows nothing of tools leaves the choice to their description.
  return has_call || shows_tools(false) ? nullptr : &kCallFormats.front();
}

std::string TemplateProbe::nearest_effort(const std::string& effort) const {
  const auto* wanted = std::ranges::find(kEfforts, effort);
  if (wanted == kEfforts.end() || !template_.mentions("reasoning_effort")) return effort;

  // Harmony's template prints whatever it is given, and the models know three levels.
  if (reasoning_format().is_harmony())
    return kEfforts[std::clamp<ptrdiff_t>(wanted - kEfforts.begin(), 2, 4)];

  const auto rendered = [&](const std::string& level) {
    Json variables = variables_;
    variables["reasoning_effort"] = level;
    return render(conversation({"user"}), false, &variables);
  };
  // Some templates fall back on their default for a level that they do not know.
  const std::string fallback = rendered("probe");
  const auto is_taken = [&](const std::string& level) {
    const std::string prompt = rendered(level);
    return !prompt.empty() && (prompt != fallback || template_.mentions("'" + level + "'") ||
                               template_.mentions('"' + level + '"'));
  };
  const auto place = wanted - kEfforts.begin();
  for (ptrdiff_t distance = 0; distance < std::ssize(kEfforts); ++distance) {
    for (const ptrdiff_t at : {place + distance, place - distance}) {
      // A little effort is not none.
      const bool is_level = at < std::ssize(kEfforts) && (at > 0 || (at == 0 && place == 0));
      if (is_level && is_taken(kEfforts[at])) return kEfforts[at];
    }
  }
  return effort;
}

}  // namespace isoline::text
