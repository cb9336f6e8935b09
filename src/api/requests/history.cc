#include "api/requests/history.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <optional>

#include "base/error.h"
#include "base/json.h"

namespace isoline::api {
namespace {

constexpr const char* kResultOpen = "<tool_response>\n";
constexpr const char* kResultClose = "\n</tool_response>";

bool is_system(const Json& message) {
  return message["role"] == "system" || message["role"] == "developer";
}

const std::string& system_text(const Json& message) {
  if (!message["content"].is_string()) reject("a system message can hold only text");
  return message["content"].get_ref<const std::string&>();
}

// Each is a text or a list of parts.
void append_content(Json& content, const Json& more) {
  const auto as_parts = [](const Json& given) {
    return given.is_array() ? given : Json::array({{{"type", "text"}, {"text", given}}});
  };
  if (content.is_string() && more.is_string()) {
    content.get_ref<std::string&>() += more.get_ref<const std::string&>();
    return;
  }
  if (content.is_string()) content = as_parts(content);
  for (const Json& part : as_parts(more)) content.push_back(part);
}

void prepend_content(Json& content, const std::string& text) {
  Json joined = text;
  append_content(joined, content);
  content = std::move(joined);
}

// `turn` is what follows the assistant's message with these calls.
void order_results(const std::vector<JsonFields>& calls, std::span<JsonFields> turn,
                   std::vector<JsonFields>& ordered) {
  const auto id_of = [](const JsonFields& owner, const char* key) {
    const Json* id = owner.find(key);
    return id != nullptr && id->is_string() ? id->get<std::string>() : "";
  };
  std::map<std::string, size_t> places;
  for (const JsonFields& call : calls) places.emplace(id_of(call, "id"), places.size());
  std::multimap<size_t, const JsonFields*> results;
  for (const JsonFields& message : turn) {
    if (message.json().value("role", Json()) != "tool") continue;
    const auto place = places.find(id_of(message, "tool_call_id"));
    results.emplace(place != places.end() ? place->second : SIZE_MAX, &message);
  }

  // Without ids that tell the calls apart, the order is all there is to go by.
  const bool has_ids = places.size() == calls.size() && !places.contains("");
  const bool are_known = !results.contains(SIZE_MAX);
  auto next = results.begin();
  size_t answered = 0;
  const auto skip_to = [&](size_t place) {
    for (; are_known && answered < place; ++answered) {
      ordered.emplace_back(Json{{"role", "tool"},
                                {"tool_call_id", id_of(calls[answered], "id")},
                                {"content", "(no result)"}},
                           "");
    }
  };
  for (const JsonFields& message : turn) {
    if (!has_ids || message.json().value("role", Json()) != "tool") {
      ordered.push_back(message);
      continue;
    }
    skip_to(next->first);
    answered = next->first + 1;
    ordered.push_back(*(next++)->second);
    if (next == results.end()) skip_to(calls.size());
  }
}

std::string spelled_calls(const Json& calls, const text::CallFormat& format) {
  std::vector<std::pair<std::string, Json>> named;
  for (const JsonFields& call :
       JsonFields(Json{{"tool_calls", calls}}, "").list<JsonFields>("tool_calls")) {
    const auto function = call.require<JsonFields>("function");
    named.emplace_back(function.require<std::string>("name"),
                       function.require<JsonFields>("arguments").json());
  }
  return text::write_calls(format, named);
}

// Calls become the assistant's text, and their results the user's.
Json with_calls_as_text(Json messages, const text::CallFormat& format) {
  Json result = Json::array();
  bool after_result = false;
  for (Json& message : messages) {
    if (message.contains("tool_calls")) {
      const char* gap = message["content"] == Json("") ? "" : "\n";
      append_content(message["content"], gap + spelled_calls(message["tool_calls"], format));
      message.erase("tool_calls");
    }
    const bool is_result = message["role"] == "tool";
    if (is_result) {
      prepend_content(message["content"], kResultOpen);
      append_content(message["content"], kResultClose);
      message["role"] = "user";
    }
    if (after_result && message["role"] == "user") {
      append_content(result.back()["content"], "\n");
      append_content(result.back()["content"], message["content"]);
    } else {
      result.push_back(std::move(message));
    }
    after_result = is_result;
  }
  return result;
}

// Each call gets a message of its own, before its result.
Json with_single_calls(Json messages) {
  Json result = Json::array();
  Json calls;
  size_t next = 0;
  for (Json& message : messages) {
    if (message.contains("tool_calls")) {
      calls = std::exchange(message["tool_calls"], Json::array({message["tool_calls"][0]}));
      next = 0;
    } else if (message["role"] == "tool" && next > 0 && next < calls.size()) {
      result.push_back(
          {{"role", "assistant"}, {"content", ""}, {"tool_calls", Json::array({calls[next]})}});
    }
    if (message["role"] == "tool") ++next;
    result.push_back(std::move(message));
  }
  return result;
}

void shorten_id(Json& owner, const char* key, size_t length) {
  if (!owner.contains(key) || !owner[key].is_string()) return;
  std::string id = std::string(length, '0') + owner[key].get<std::string>();
  std::erase_if(id, [](unsigned char c) { return std::isalnum(c) == 0; });
  owner[key] = id.substr(id.size() - length);
}

// Kimi reads a call's name from its id.
void number_calls(Json& messages) {
  std::map<Json, Json> ids;
  size_t count = 0;
  for (Json& message : messages) {
    if (const auto id = ids.find(message.value("tool_call_id", Json()));
        id != ids.end() && message["role"] == "tool")
      message["tool_call_id"] = id->second;
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) {
      const Json& name = call["function"]["name"];
      const Json id =
          fmt::format("functions.{}:{}", name.is_string() ? name.get<std::string>() : "", count++);
      ids[std::exchange(call["id"], id)] = id;
    }
  }
}

void write_arguments_as_text(Json& messages) {
  for (Json& message : messages) {
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"])
      call["function"]["arguments"] = to_text(call["function"]["arguments"]);
  }
}

// A note joins the message before it, so that it starts no new turn: templates drop the reasoning
// of all turns but the last.
Json with_notes_in_turns(Json messages, size_t kept) {
  Json result = Json::array();
  std::string waiting;
  const auto takes_note = [](const Json& message) {
    return message["role"] == "user" || message["role"] == "tool";
  };
  const auto add_waiting = [&] {
    if (!waiting.empty()) result.push_back({{"role", "user"}, {"content", waiting}});
  };
  bool after_note = false;
  for (Json& message : messages) {
    // Some templates take no two of the user's messages in a row.
    if (std::exchange(after_note, false) && message["role"] == "user" &&
        result.back()["role"] == "user") {
      append_content(result.back()["content"], "\n\n");
      append_content(result.back()["content"], message["content"]);
      continue;
    }
    if (!is_system(message) || result.size() < kept) {
      if (takes_note(message) && !waiting.empty()) {
        prepend_content(message["content"], waiting + "\n\n");
      } else {
        add_waiting();
      }
      waiting.clear();
      result.push_back(std::move(message));
      continue;
    }
    const std::string note = fmt::format("<system>\n{}\n</system>", system_text(message));
    if (!result.empty() && takes_note(result.back())) {
      append_content(result.back()["content"], "\n\n" + note);
      after_note = true;
    } else {
      waiting += (waiting.empty() ? "" : "\n\n") + note;
    }
  }
  add_waiting();
  return result;
}

void merge_first(size_t count, Json& messages) {
  std::string merged;
  for (size_t i = 0; i < count; ++i) merged += (i == 0 ? "" : "\n\n") + system_text(messages[i]);
  messages.erase(messages.begin() + 1, messages.begin() + static_cast<ptrdiff_t>(count));
  messages[0] = {{"role", "system"}, {"content", std::move(merged)}};
}

size_t leading_system_messages(const Json& messages) {
  return std::find_if_not(messages.begin(), messages.end(), is_system) - messages.begin();
}

}  // namespace

std::vector<JsonFields> with_results_in_order(std::vector<JsonFields> messages) {
  const auto is_assistants = [](const JsonFields& message) {
    return message.json().value("role", Json()) == "assistant";
  };
  std::vector<JsonFields> ordered;
  for (auto at = messages.begin(); at != messages.end();) {
    std::vector<JsonFields> calls;
    do {
      std::ranges::move(at->list<JsonFields>("tool_calls"), std::back_inserter(calls));
      ordered.push_back(*at++);
    } while (at != messages.end() && is_assistants(*at));
    const auto end = std::find_if(at, messages.end(), is_assistants);
    order_results(calls, {at, end}, ordered);
    at = end;
  }
  return ordered;
}

void fit_tools(const text::TemplateProbe& probe, const text::CallFormat& format, const Json& tools,
               Json& messages) {
  if (probe.shows_tools(is_system(messages[0]))) return;
  std::string text = "# Tools\n\nYou may call these functions:\n";
  for (const Json& tool : tools) text += "\n" + to_text(tool.value("function", tool));
  const std::pair<std::string, Json> example{"function_name", {{"parameter_name", "value"}}};
  text += fmt::format(
      "\n\nTo call one, end your reply with the call, on a new line and in exactly this "
      "form:\n\n{}",
      text::write_calls(format, {&example, 1}));
  messages.insert(messages.begin() + static_cast<ptrdiff_t>(leading_system_messages(messages)),
                  Json{{"role", "developer"}, {"content", std::move(text)}});
}

void fit_calls(const text::TemplateProbe& probe, const text::CallFormat& format, Json& messages) {
  size_t most_calls = 0;
  for (Json& message : messages) {
    if (format.id_length > 0) shorten_id(message, "tool_call_id", format.id_length);
    if (!message.contains("tool_calls")) continue;
    most_calls = std::max(most_calls, message["tool_calls"].size());
    for (Json& call : message["tool_calls"]) {
      if (format.id_length > 0) shorten_id(call, "id", format.id_length);
    }
  }
  if (most_calls == 0) return;
  if (format.is_numbered) number_calls(messages);
  if (!probe.shows_calls(1)) {
    messages = with_calls_as_text(std::move(messages), format);
    return;
  }
  if (most_calls > 1 && !probe.shows_calls(2)) messages = with_single_calls(std::move(messages));
  if (probe.takes_arguments_as_text()) write_arguments_as_text(messages);
}

void fit_to_harmony(Json& messages, Json& tools) {
  for (Json& tool : tools) {
    if (tool.contains("function") && tool["function"].is_object() &&
        tool["function"]["description"].is_null())
      tool["function"]["description"] = "";
  }
  for (Json& message : messages) {
    if (!message.contains("tool_calls") || !message.contains("reasoning")) continue;
    // The template puts the content of such a message on the analysis channel too.
    message["thinking"] = message["reasoning"];
    if (message["content"] == Json("") || !message["content"].is_string()) continue;
    append_content(message["thinking"], "\n\n");
    append_content(message["thinking"], std::exchange(message["content"], ""));
  }
}

void merge_system_messages(Json& messages) {
  auto& list = messages.get_ref<Json::array_t&>();
  const auto count = std::stable_partition(list.begin(), list.end(), is_system) - list.begin();
  if (count > 0) merge_first(count, messages);
}

void fit_system_messages(const text::TemplateProbe& probe, Json& messages) {
  const size_t leading = leading_system_messages(messages);
  const auto late = messages.begin() + static_cast<ptrdiff_t>(leading);
  // Templates know no developer, and some would leave the message out without a word.
  const bool has_developer = std::any_of(
      messages.begin(), late, [](const Json& message) { return message["role"] == "developer"; });
  const bool has_more = leading > 1 || std::any_of(late, messages.end(), is_system);
  const bool keeps_all = !has_more || probe.keeps_late_system_messages();

  if (has_developer || (leading > 1 && !keeps_all)) merge_first(leading, messages);
  if (leading > 0 && !probe.takes_system_message()) {
    messages = with_notes_in_turns(std::move(messages), 0);
  } else if (!keeps_all) {
    messages = with_notes_in_turns(std::move(messages), std::min<size_t>(leading, 1));
  }
  for (Json& message : messages) {
    if (is_system(message)) message["role"] = "system";
  }
}

}  // namespace isoline::api
