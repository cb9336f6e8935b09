#include "text/jinja/syntax.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "text/jinja/expression_parser.h"

namespace isoline::text::jinja {
namespace {

using enum Statement::Kind;

class Parser : ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  // Reads up to the end of the template, or up to the name in a tag that is one of `endings`.
  std::vector<Statement> body(std::initializer_list<std::string_view> endings) {
    const Nesting nesting(*this);
    std::vector<Statement> statements;
    while (peek().kind != Token::Kind::kEnd) {
      const Token& token = next();
      if (token.kind == Token::Kind::kText) {
        statements.push_back({kPrint, token.line, {literal(token.text)}});
      } else if (token.text == "{{") {
        statements.push_back({kPrint, token.line, {values()}});
        expect("}}");
      } else if (std::ranges::any_of(endings, [&](std::string_view name) { return at(name); })) {
        return statements;
      } else {
        statements.push_back(tag(token.line));
        expect("%}");
      }
    }
    if (endings.size() != 0) fail_expecting(fmt::format("'{}'", *endings.begin()));
    return statements;
  }

 private:
  Expression values() { return tuple(&ExpressionParser::expression); }

  Statement tag(size_t line) {
    const std::string name = expect_name();
    if (name == "if") return condition(line);
    if (name == "for") return loop(line);
    if (name == "set") return assignment(line);
    if (name == "macro") return macro(line);
    if (name == "filter") return capture(line, filter(variable(kCaptured)), "endfilter");
    // Marks the assistant's text for training, and prints it as it is.
    if (name == "generation") return capture(line, variable(kCaptured), "endgeneration");
    if (in_loop_ && name == "break") return {kBreak, line};
    if (in_loop_ && name == "continue") return {kContinue, line};
    fail_at(line, fmt::format("the tag '{}' is out of place or not supported", name));
  }

  // Ends the current tag, and adds what follows it to the statement.
  void add_body(Statement& statement, std::initializer_list<std::string_view> endings,
                bool in_loop) {
    expect("%}");
    const bool outer = std::exchange(in_loop_, in_loop);
    statement.bodies.push_back(body(endings));
    in_loop_ = outer;
  }

  void add_else(Statement& statement, std::string_view ending) {
    if (accept("else")) {
      add_body(statement, {ending}, in_loop_);
    } else {
      statement.bodies.emplace_back();
    }
    expect(ending);
  }

  Statement condition(size_t line) {
    Statement statement{kIf, line};
    while (statement.bodies.empty() || accept("elif")) {
      statement.expressions.push_back(values());
      add_body(statement, {"endif", "elif", "else"}, in_loop_);
    }
    add_else(statement, "endif");
    return statement;
  }

  Statement loop(size_t line) {
    Statement statement{kFor, line, {tuple(&ExpressionParser::postfix)}};
    expect("in");
    statement.expressions.push_back(tuple(&ExpressionParser::disjunction));
    statement.expressions.push_back(accept("if") ? expression() : literal(true));
    add_body(statement, {"endfor", "else"}, true);
    add_else(statement, "endfor");
    return statement;
  }

  Statement assignment(size_t line) {
    Expression target = tuple(&ExpressionParser::postfix);
    if (accept("=")) return {kSet, line, {std::move(target), values()}};
    Statement statement = capture(line, variable(kCaptured), "endset");
    statement.expressions.push_back(std::move(target));
    return statement;
  }

  Statement capture(size_t line, Expression value, std::string_view ending) {
    while (accept("|")) value = filter(std::move(value));
    Statement statement{kCapture, line, {std::move(value)}};
    add_body(statement, {ending}, false);
    expect(ending);
    return statement;
  }

  Statement macro(size_t line) {
    Statement statement{kMacro, line, {variable(expect_name())}};
    expect("(");
    while (!accept(")")) {
      const std::string name = expect_name();
      statement.expressions.push_back(variable(name));
      statement.expressions.push_back(
          accept("=") ? expression()
                      : literal(Undefined{fmt::format("'{}' was not passed", name)}));
      if (!at(")")) expect(",");
    }
    add_body(statement, {"endmacro"}, false);
    expect("endmacro");
    return statement;
  }

  bool in_loop_ = false;
};

}  // namespace

std::vector<Statement> parse(std::string_view source) { return Parser(tokenize(source)).body({}); }

}  // namespace isoline::text::jinja
