#pragma once

#include <vector>

#include "base/json_fields.h"
#include "text/template_probe.h"

// Fits a conversation to what its chat template can express. Each change depends only on the
// messages near it, so a conversation that grows keeps its cached prefix.
namespace isoline::api {

// Many templates pair results with calls by their place. So each result is put where its call is,
// and a call that is skipped gets a result that says so.
std::vector<JsonFields> with_results_in_order(std::vector<JsonFields> messages);

// Describes the tools in the system message, if the template would drop them.
void fit_tools(const text::TemplateProbe& probe, const text::CallFormat& format, const Json& tools,
               Json& messages);

// Rewrites the calls and results that the template would drop or refuse.
void fit_calls(const text::TemplateProbe& probe, const text::CallFormat& format, Json& messages);

// Moves what every system and developer message says into one, at the start.
void merge_system_messages(Json& messages);

// Leaves no developer message, and system messages only where the template keeps them.
void fit_system_messages(const text::TemplateProbe& probe, Json& messages);

// gpt-oss's template takes reasoning as `thinking`, but not beside content, and needs descriptions.
void fit_to_harmony(Json& messages, Json& tools);

}  // namespace isoline::api
