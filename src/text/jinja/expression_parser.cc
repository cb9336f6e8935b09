#include "text/jinja/expression_parser.h"

#include <fmt/core.h>

#include <algorithm>

namespace isoline::text::jinja {
namespace {

using enum Expression::Kind;

constexpr size_t kMaxNesting = 64;
constexpr size_t kMaxHeight = 200;

template <typename... Parts>
std::vector<Expression> operands(Parts... parts) {
  std::vector<Expression> result;
  (result.push_back(std::move(parts)), ...);
  return result;
}

}  // namespace

ExpressionParser::Nesting::Nesting(ExpressionParser& parser) : parser_(parser) {
  if (++parser.depth_ > kMaxNesting) {
    fail_at(parser.peek().line, fmt::format("nested more than {} levels deep", kMaxNesting));
  }
}

const Token& ExpressionParser::peek(size_t offset) const {
  return tokens_[std::min(position_ + offset, tokens_.size() - 1)];
}

const Token& ExpressionParser::next() {
  const Token& token = peek();
  ++position_;
  return token;
}

bool ExpressionParser::at(std::string_view text, size_t offset) const {
  const Token& token = peek(offset);
  return (token.kind == Token::Kind::kSymbol || token.kind == Token::Kind::kName) &&
         token.text == text;
}

bool ExpressionParser::accept(std::string_view text) {
  const bool found = at(text);
  if (found) next();
  return found;
}

void ExpressionParser::expect(std::string_view text) {
  if (!accept(text)) fail_expecting(fmt::format("'{}'", text));
}

std::string ExpressionParser::expect_name() {
  if (peek().kind != Token::Kind::kName) fail_expecting("a name");
  return next().text;
}

void ExpressionParser::fail_expecting(std::string_view wanted) const {
  fail_at(peek().line, fmt::format("expected {}, found {}", wanted, peek().text));
}

Expression ExpressionParser::make(Expression::Kind kind, std::string name,
                                  std::vector<Expression> parts) const {
  Expression result{.kind = kind, .name = std::move(name), .operands = std::move(parts)};
  for (const Expression& part : result.operands) {
    result.height = std::max(result.height, part.height + 1);
  }
  if (result.height > kMaxHeight) {
    fail_at(peek().line, fmt::format("an expression chains more than {} operations", kMaxHeight));
  }
  return result;
}

Expression ExpressionParser::make(Expression::Kind kind, std::string name, Expression left,
                                  Expression right) const {
  return make(kind, std::move(name), operands(std::move(left), std::move(right)));
}

Expression ExpressionParser::negate(Expression operand) const {
  return make(kNot, "", operands(std::move(operand)));
}

Expression ExpressionParser::left_associative(Expression::Kind kind,
                                              std::initializer_list<std::string_view> operators,
                                              Level operand) {
  Expression left = (this->*operand)();
  while (std::ranges::any_of(operators, [&](std::string_view text) { return at(text); })) {
    const std::string& name = next().text;
    left = make(kind, name, std::move(left), (this->*operand)());
  }
  return left;
}

Expression ExpressionParser::tuple(Level element) {
  Expression first = (this->*element)();
  if (!at(",")) return first;
  std::vector<Expression> items = operands(std::move(first));
  while (accept(",") && !at(")") && !at("%}") && !at("}}") && !at("in") && !at("=")) {
    items.push_back((this->*element)());
  }
  return make(kTuple, "", std::move(items));
}

Expression ExpressionParser::expression() {
  const Nesting nesting(*this);
  Expression result = disjunction();
  while (accept("if")) {
    Expression condition = disjunction();
    Expression other = accept("else") ? expression() : literal({});
    result =
        make(kConditional, "", operands(std::move(result), std::move(condition), std::move(other)));
  }
  return result;
}

Expression ExpressionParser::disjunction() {
  return left_associative(kOr, {"or"}, &ExpressionParser::conjunction);
}

Expression ExpressionParser::conjunction() {
  return left_associative(kAnd, {"and"}, &ExpressionParser::negation);
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Nesting nesting(*this);
  return negate(negation());
}

// a < b < c means a < b and b < c.
Expression ExpressionParser::comparison() {
  Expression left = sum();
  std::optional<Expression> chain;
  while (at("==") || at("!=") || at("<") || at("<=") || at(">") || at(">=") || at("in") ||
         (at("not") && at("in", 1))) {
    const bool negated = accept("not");
    const std::string& name = next().text;
    Expression right = sum();
    Expression link = make(kOperator, name, std::move(left), right);
    if (negated) link = negate(std::move(link));
    chain = chain ? make(kAnd, "", *std::move(chain), std::move(link)) : std::move(link);
    left = std::move(right);
  }
  return chain ? *std::move(chain) : std::move(left);
}

Expression ExpressionParser::sum() {
  return left_associative(kOperator, {"+", "-"}, &ExpressionParser::concatenation);
}

Expression ExpressionParser::concatenation() {
  return left_associative(kOperator, {"~"}, &ExpressionParser::product);
}

Expression ExpressionParser::product() {
  return left_associative(kOperator, {"*", "/", "//", "%"}, &ExpressionParser::power);
}

Expression ExpressionParser::power() {
  return left_associative(kOperator, {"**"}, &ExpressionParser::filtered);
}

Expression ExpressionParser::filtered() {
  Expression result = signed_postfix();
  while (at("|") || at("is")) {
    result = next().text == "|" ? filter(std::move(result)) : test(std::move(result));
  }
  return result;
}

Expression ExpressionParser::signed_postfix() {
  if (!at("-") && !at("+")) return postfix();
  const Nesting nesting(*this);
  const std::string& sign = next().text;
  return make(kOperator, sign, literal(int64_t{0}), signed_postfix());
}

Expression ExpressionParser::postfix() {
  Expression result = primary();
  while (true) {
    if (accept(".")) {
      result = peek().value.is<int64_t>()
                   ? make(kItem, "", std::move(result), literal(next().value))
                   : make(kAttribute, expect_name(), operands(std::move(result)));
    } else if (accept("[")) {
      result = subscript(std::move(result));
    } else if (at("(")) {
      result = call(kCall, "", std::move(result));
    } else {
      return result;
    }
  }
}

Expression ExpressionParser::primary() {
  if (peek().kind == Token::Kind::kLiteral) {
    Value value = next().value;
    while (value.is<std::string>() && peek().value.is<std::string>()) {
      value = value.string() + next().value.string();
    }
    return literal(value);
  }
  if (accept("true") || accept("True")) return literal(true);
  if (accept("false") || accept("False")) return literal(false);
  if (accept("none") || accept("None")) return literal(None{});
  if (accept("[")) return collection(kList, "]");
  if (accept("{")) return collection(kDict, "}");
  if (accept("(")) {
    Expression inner = at(")") ? make(kTuple, "", {}) : tuple(&ExpressionParser::expression);
    expect(")");
    return inner;
  }
  if (peek().kind != Token::Kind::kName) fail_expecting("an expression");
  return variable(next().text);
}

Expression ExpressionParser::collection(Expression::Kind kind, std::string_view closing) {
  std::vector<Expression> items;
  while (!accept(closing)) {
    items.push_back(expression());
    if (kind == kDict) {
      expect(":");
      items.push_back(expression());
    }
    if (!at(closing)) expect(",");
  }
  return make(kind, "", std::move(items));
}

Expression ExpressionParser::subscript(Expression object) {
  std::vector<Expression> parts =
      operands(std::move(object), at(":") ? literal(None{}) : expression());
  const bool is_slice = at(":");
  while (is_slice && parts.size() < 4) {
    parts.push_back(accept(":") && !at(":") && !at("]") ? expression() : literal(None{}));
  }
  expect("]");
  return make(is_slice ? kSlice : kItem, "", std::move(parts));
}

Expression ExpressionParser::filter(Expression subject) {
  return call(kFilter, expect_name(), std::move(subject));
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = accept("not");
  std::string name = expect_name();
  // One argument needs no parentheses: x is divisibleby 3.
  const bool bare_argument =
      peek().kind == Token::Kind::kLiteral || at("[") || at("{") ||
      (peek().kind == Token::Kind::kName && !at("else") && !at("or") && !at("and"));
  Expression result = bare_argument ? make(kTest, std::move(name), std::move(subject), postfix())
                                    : call(kTest, std::move(name), std::move(subject));
  return negated ? negate(std::move(result)) : result;
}

// Reads the arguments in parentheses, if there are any.
Expression ExpressionParser::call(Expression::Kind kind, std::string name, Expression subject) {
  std::vector<Expression> parts = operands(std::move(subject));
  std::vector<std::string> keywords;
  for (const bool opened = accept("("); opened && !accept(")");) {
    if (accept(kUnpacked)) {
      keywords.emplace_back(kUnpacked);
    } else if (at("=", 1) || !keywords.empty()) {
      keywords.push_back(expect_name());
      expect("=");
    }
    parts.push_back(expression());
    if (!at(")")) expect(",");
  }
  Expression result = make(kind, std::move(name), std::move(parts));
  result.keywords = std::move(keywords);
  return result;
}

}  // namespace isoline::text::jinja
