#pragma once

#include <string>
#include <vector>

#include "text/jinja/value.h"

namespace isoline::text::jinja {

// The keyword of an argument that is a dict of further named arguments.
inline constexpr std::string_view kUnpacked = "**";

struct Expression {
  enum class Kind : uint8_t {  // With the operands of each:
    kLiteral,
    kVariable,
    kList,         // items
    kTuple,        // items
    kDict,         // key, value, key, value, ...
    kAttribute,    // object
    kItem,         // object, key
    kSlice,        // object, start, stop, step
    kCall,         // function, arguments
    kFilter,       // subject, arguments
    kTest,         // subject, arguments
    kNot,          // operand
    kAnd,          // left, right
    kOr,           // left, right
    kOperator,     // left, right
    kConditional,  // result, condition, other result
  };

  Kind kind = Kind::kLiteral;
  std::string name;  // Of the variable, attribute, filter, test or operator.
  std::vector<Expression> operands;
  std::vector<std::string> keywords;  // The names of the last arguments.
  Value literal;
  size_t height = 0;
};

struct Statement {
  enum class Kind : uint8_t {  // With the expressions and bodies of each:
    kPrint,                    // value
    kIf,                       // conditions; a body for each, and one for else
    kFor,                      // target, items, condition; the body, and one for else
    kSet,                      // target, value
    kCapture,                  // value, which reads the output of the body as kCaptured [, target]
    kMacro,                    // name, parameter, default, parameter, default, ...; the body
    kBreak,
    kContinue,
  };

  Kind kind;
  size_t line;
  std::vector<Expression> expressions;
  std::vector<std::vector<Statement>> bodies;
};

// A variable that no template can spell.
inline constexpr const char* kCaptured = "(captured)";

std::vector<Statement> parse(std::string_view source);

}  // namespace isoline::text::jinja
