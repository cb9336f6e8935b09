#pragma once

#include <initializer_list>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace isoline::text::jinja {

// A cursor over tokens that knows Jinja's expressions. Statements are parsed on top of it.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  // Bounds the parser's recursion while it lives.
  class Nesting {
   public:
    explicit Nesting(ExpressionParser& parser);
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { --parser_.depth_; }

   private:
    ExpressionParser& parser_;
  };

  const Token& peek(size_t offset = 0) const;
  const Token& next();
  // These take a symbol or a keyword.
  bool at(std::string_view text, size_t offset = 0) const;
  bool accept(std::string_view text);
  void expect(std::string_view text);
  std::string expect_name();
  [[noreturn]] void fail_expecting(std::string_view wanted) const;

  Expression expression();
  Expression disjunction();  // An expression that stops before a trailing `if`.
  Expression postfix();      // A primary with its attributes, items and calls.
  // One `element`, or a tuple of them if there is a comma.
  Expression tuple(Expression (ExpressionParser::*element)());
  Expression filter(Expression subject);  // From the filter's name on.

 private:
  using Level = Expression (ExpressionParser::*)();

  Expression make(Expression::Kind kind, std::string name, std::vector<Expression> parts) const;
  Expression make(Expression::Kind kind, std::string name, Expression left, Expression right) const;
  Expression negate(Expression operand) const;
  Expression left_associative(Expression::Kind kind,
                              std::initializer_list<std::string_view> operators, Level operand);
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression sum();
  Expression concatenation();
  Expression product();
  Expression power();
  Expression filtered();
  Expression signed_postfix();
  Expression primary();
  Expression collection(Expression::Kind kind, std::string_view closing);
  Expression subscript(Expression object);
  Expression test(Expression subject);
  Expression call(Expression::Kind kind, std::string name, Expression subject);

  std::vector<Token> tokens_;
  size_t position_ = 0;
  size_t depth_ = 0;
};

inline Expression literal(Value value) { return {.literal = std::move(value)}; }
inline Expression variable(std::string name) {
  return {.kind = Expression::Kind::kVariable, .name = std::move(name)};
}

}  // namespace isoline::text::jinja
