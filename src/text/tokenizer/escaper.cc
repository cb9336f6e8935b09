#include "text/tokenizer/escaper.h"

#include <fmt/core.h>

#include <algorithm>
#include <random>

#include "base/cancellation.h"
#include "base/strings.h"
#include "text/jinja/python_strings.h"
#include "text/markers.h"
#include "text/unicode.h"

namespace isoline::text {
namespace {

bool is_plain_word(std::string_view text) {
  return std::ranges::all_of(split_characters(text), [](std::string_view character) {
    return is_word_character(first_character(character).code);
  });
}

}  // namespace

// Digits and tildes pass unchanged through a template's filters, such as tojson and upper.
Escaper::Escaper() {
  std::random_device random;
  mark_ = fmt::format("~{:010}{:010}~", random(), random());
}

// A plain word is left alone, since it may be a role or a key that the template looks for.
void Escaper::add(const AddedToken& special) {
  if (is_plain_word(special.content)) return;
  tokens_.add(special.content, special);
  std::string_view rest = special.content;
  rest.remove_prefix(first_character(rest).size);
  if (is_plain_word(rest)) return;
  tails_.add(rest, special);
  rest.remove_suffix(last_character(rest).size);
  if (!is_plain_word(rest)) interiors_.emplace(rest);
}

std::string Escaper::escape(std::string_view text, bool keeps_markers) const {
  const bool could_be_completed =
      interiors_.contains(text) || tails_.longest_prefix(text).first != nullptr;
  std::string escaped = could_be_completed ? mark_ : "";
  // A token may begin in one text and end in the next, and templates trim what lies between.
  std::string_view rest = jinja::strip(text, jinja::Side::kRight);
  const std::string_view space = text.substr(rest.size());
  while (!rest.empty()) {
    throw_if_cancelled();
    const auto is_next = [&](std::string_view marker) { return rest.starts_with(marker); };
    const Character first = first_character(rest);
    escaped += rest.substr(0, first.size);
    if (tokens_.may_start(rest) &&
        (!is_word_character(first.code) || tokens_.longest_prefix(rest).first != nullptr) &&
        !(keeps_markers && std::ranges::any_of(kMarkers, is_next))) {
      escaped += mark_;
    }
    rest.remove_prefix(first.size);
  }
  return escaped.append(space);
}

std::string Escaper::unescape(std::string_view text) const { return replace_all(text, mark_, ""); }

}  // namespace isoline::text
