// A template, parsed and rendered.

#include "fuzz/driver/input.h"
#include "text/jinja/template.h"
#include "text/unicode.h"

namespace isoline::fuzz {

void run(const Input& input) {
  const JsonFields variables = input.fields("variables");
  as_a_request([&] {
    const std::string source = input["template"];
    const std::string rendered = text::jinja::Template(source).render(variables.json());
    check(text::is_valid_utf8(rendered) || !text::is_valid_utf8(source), "UTF-8 renders as UTF-8");
  });
}

}  // namespace isoline::fuzz
