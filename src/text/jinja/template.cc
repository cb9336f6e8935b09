#include "text/jinja/template.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/cancellation.h"
#include "base/error.h"
#include "base/json.h"
#include "text/jinja/builtins.h"
#include "text/jinja/lexer.h"
#include "text/jinja/printing.h"
#include "text/jinja/syntax.h"

namespace isoline::text::jinja {
namespace {

constexpr size_t kMaxSteps = 20'000'000;
constexpr size_t kMaxDepth = 512;

struct Scope {
  std::shared_ptr<Scope> parent;
  std::map<std::string, Value> variables;
};

Value loop_variable(const List& items, size_t index) {
  Dict loop;
  loop.set("index", index + 1);
  loop.set("index0", index);
  loop.set("revindex", items.size() - index);
  loop.set("revindex0", items.size() - index - 1);
  loop.set("first", index == 0);
  loop.set("last", index + 1 == items.size());
  loop.set("length", items.size());
  loop.set("depth", int64_t{1});
  loop.set("depth0", int64_t{0});
  if (index > 0) loop.set("previtem", items[index - 1]);
  if (index + 1 < items.size()) loop.set("nextitem", items[index + 1]);
  loop.set("cycle", Function([index](const Arguments& choices) {
             return choices.require(index % std::max<size_t>(choices.positional.size(), 1), "item");
           }));
  return loop;
}

// Whether something needs to know the items that a loop has yet to visit.
bool looks_ahead(const Expression& expression) {
  static constexpr std::array kNames{"last", "length", "nextitem", "revindex", "revindex0"};
  if (expression.kind == Expression::Kind::kAttribute && expression.operands[0].name == "loop") {
    return std::ranges::count(kNames, expression.name) != 0;
  }
  return expression.name == "loop" ||
         std::ranges::any_of(expression.operands,
                             [](const Expression& part) { return looks_ahead(part); });
}

bool names_loop(const Expression& expression) {
  return expression.name == "loop" || std::ranges::any_of(expression.operands, names_loop);
}

bool any_expression(const std::vector<Statement>& body, bool (*test)(const Expression&)) {
  const auto holds_one = [&](const auto& inner) { return any_expression(inner, test); };
  return std::ranges::any_of(body, [&](const Statement& statement) {
    return std::ranges::any_of(statement.expressions, test) ||
           std::ranges::any_of(statement.bodies, holds_one);
  });
}

class Interpreter {
 public:
  Interpreter() = default;
  Interpreter(const Interpreter&) = delete;
  Interpreter& operator=(const Interpreter&) = delete;
  // Namespaces can hold each other, in a ring or in a chain too long to free by recursion.
  ~Interpreter() {
    for (const Namespace& space : namespaces_) *space.members = {};
  }

  std::string render(const std::vector<Statement>& body, const Json& variables) {
    try {
      for (const auto& [name, value] : variables.items()) {
        scope_->variables[name] = Value::from_json(value);
      }
      return capture(body);
    } catch (const InputError&) {
      throw;  // From raise_exception, in the template's own words.
    } catch (const Error& error) {
      fail_at(line_, error.what());
    }
  }

 private:
  enum class Flow : uint8_t { kNext, kBreak, kContinue };

  // Counts a step of work, and a level of recursion while it lives.
  class Step {
   public:
    explicit Step(Interpreter& interpreter) : depth_(interpreter.depth_) {
      throw_if_cancelled();
      if (++interpreter.steps_ > kMaxSteps) fail("rendering takes more than {} steps", kMaxSteps);
      if (++depth_ > kMaxDepth) fail("rendering recurses more than {} levels deep", kMaxDepth);
    }
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step() { --depth_; }

   private:
    size_t& depth_;
  };

  template <typename Action>
  auto within(std::shared_ptr<Scope> parent, const Action& action) {
    std::shared_ptr<Scope> outer =
        std::exchange(scope_, std::make_shared<Scope>(Scope{std::move(parent)}));
    auto result = action();
    scope_ = std::move(outer);
    return result;
  }

  std::string capture(const std::vector<Statement>& body) {
    std::string outer = std::exchange(out_, {});
    run(body);
    return std::exchange(out_, std::move(outer));
  }

  void print(const Value& value) {
    out_ += to_str(value);
    check_string_size(out_.size());
  }

  Flow run(const std::vector<Statement>& body) {
    const Step step(*this);
    for (const Statement& statement : body) {
      if (const Flow flow = run(statement); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  Flow run(const Statement& statement) {
    line_ = statement.line;
    const std::vector<Expression>& parts = statement.expressions;
    switch (statement.kind) {
      using enum Statement::Kind;
      case kPrint: print(evaluate(parts[0])); break;
      case kSet: assign(parts[0], evaluate(parts[1])); break;
      case kFor: return run_loop(statement);
      case kBreak: return Flow::kBreak;
      case kContinue: return Flow::kContinue;
      case kCapture: run_capture(statement); break;
      case kMacro: define_macro(statement); break;
      case kIf: {
        size_t branch = 0;
        while (branch < parts.size() && !evaluate(parts[branch]).truthy()) ++branch;
        return run(statement.bodies[branch]);
      }
    }
    return Flow::kNext;
  }

  Flow run_loop(const Statement& loop) {
    const Expression& target = loop.expressions[0];
    const Expression& condition = loop.expressions[2];
    const List candidates = evaluate(loop.expressions[1]).items();
    // The body can change what the condition reads, so it is tested as late as possible.
    const bool lazy = condition.kind != Expression::Kind::kLiteral &&
                      !any_expression(loop.bodies[0], looks_ahead);
    const bool reads_loop = any_expression(loop.bodies[0], names_loop);  // It is costly to make.
    List items;
    auto next = candidates.begin();
    const auto has_item = [&](size_t index) {
      for (; next != candidates.end() && (!lazy || items.size() <= index); ++next) {
        const bool passes = within(scope_, [&] {
          assign(target, *next);
          return evaluate(condition).truthy();
        });
        if (passes) items.push_back(*next);
      }
      return index < items.size();
    };
    bool completed = false;  // Jinja runs `else` unless some round reaches the end of the body.
    for (size_t index = 0; has_item(index); ++index) {
      const Flow flow = within(scope_, [&] {
        assign(target, items[index]);
        if (reads_loop) scope_->variables["loop"] = loop_variable(items, index);
        return run(loop.bodies[0]);
      });
      if (flow == Flow::kBreak) break;
      completed = completed || flow == Flow::kNext;
    }
    return completed ? Flow::kNext : within(scope_, [&] { return run(loop.bodies[1]); });
  }

  void run_capture(const Statement& statement) {
    const Value value = within(scope_, [&] {
      scope_->variables[kCaptured] = capture(statement.bodies[0]);
      return evaluate(statement.expressions[0]);
    });
    if (statement.expressions.size() > 1) {
      assign(statement.expressions[1], value);
    } else {
      print(value);
    }
  }

  void define_macro(const Statement& macro) {
    // The scope holds the macro, so the macro must not hold the scope.
    assign(macro.expressions[0],
           Function([this, &macro, home = std::weak_ptr(scope_)](const Arguments& arguments) {
             if (home.expired()) fail("a macro is called after its scope has ended");
             return within(home.lock(), [&] { return call_macro(macro, arguments); });
           }));
  }

  Value call_macro(const Statement& macro, const Arguments& arguments) {
    size_t used = 0;
    for (size_t i = 1; i < macro.expressions.size(); i += 2) {
      const Value* given = arguments.find(i / 2, macro.expressions[i].name);
      assign(macro.expressions[i], given != nullptr ? *given : evaluate(macro.expressions[i + 1]));
      if (given != nullptr) ++used;
    }
    if (used != arguments.positional.size() + arguments.named.size()) {
      fail("the macro '{}' is given arguments that it does not take", macro.expressions[0].name);
    }
    const size_t caller_line = line_;
    Value result = capture(macro.bodies[0]);
    line_ = caller_line;
    return result;
  }

  void assign(const Expression& target, const Value& value) {
    if (target.kind == Expression::Kind::kVariable) {
      scope_->variables[target.name] = value;
    } else if (target.kind == Expression::Kind::kAttribute) {
      const Value object = evaluate(target.operands[0]);
      if (!object.is<Namespace>()) object.unexpected("a namespace to assign to");
      object.as<Namespace>()->members->set(target.name, value);
    } else if (target.kind == Expression::Kind::kTuple) {
      const List items = value.items();
      if (items.size() != target.operands.size()) {
        fail("cannot unpack {} values into {} names", items.size(), target.operands.size());
      }
      for (size_t i = 0; i < items.size(); ++i) assign(target.operands[i], items[i]);
    } else {
      fail("only names and the members of a namespace can be assigned to");
    }
  }

  Value look_up(const std::string& name) const {
    for (const Scope* scope = scope_.get(); scope != nullptr; scope = scope->parent.get()) {
      const auto found = scope->variables.find(name);
      if (found != scope->variables.end()) return found->second;
    }
    const Value* global = find_global(name);
    return global != nullptr ? *global : Undefined{fmt::format("'{}' is undefined", name)};
  }

  Value evaluate(const Expression& expression) {
    using enum Expression::Kind;
    const Step step(*this);
    const auto operand = [&](size_t index) { return evaluate(expression.operands[index]); };
    if (expression.kind == kLiteral) return expression.literal;
    if (expression.kind == kVariable) return look_up(expression.name);
    if (expression.kind == kConditional) return operand(operand(1).truthy() ? 0 : 2);
    if (expression.kind == kAnd || expression.kind == kOr) {
      const Value left = operand(0);
      return left.truthy() == (expression.kind == kOr) ? left : operand(1);
    }
    List values;
    for (size_t i = 0; i < expression.operands.size(); ++i) values.push_back(operand(i));
    Value result = combine(expression, std::move(values));
    if (expression.kind == kCall && result.is<Namespace>()) {
      namespaces_.push_back(*result.as<Namespace>());
    }
    return result;
  }

  // The expressions that need the values of all their operands.
  static Value combine(const Expression& expression, List values) {
    switch (expression.kind) {
      using enum Expression::Kind;
      case kList: return values;
      case kTuple: return {std::move(values), Value::Flavor::kTuple};
      case kAttribute: return get_attribute(values[0], expression.name);
      case kItem: return get_item(values[0], values[1]);
      case kSlice: return slice(values[0], values[1], values[2], values[3]);
      case kNot: return !values[0].truthy();
      case kOperator: return apply_operator(expression.name, values[0], values[1]);
      case kFilter:
        return apply_filter(expression.name, values[0], arguments_of(expression, values));
      case kTest: return apply_test(expression.name, values[0], arguments_of(expression, values));
      case kCall:
        if (!values[0].is<Function>()) values[0].unexpected("a function");
        return (*values[0].as<Function>())(arguments_of(expression, values));
      default: break;
    }
    Dict dict;
    for (size_t i = 0; i < values.size(); i += 2) dict.set(values[i], values[i + 1]);
    return dict;
  }

  static Arguments arguments_of(const Expression& call, const List& values) {
    const auto first_named = values.end() - std::ssize(call.keywords);
    Arguments arguments{.positional{values.begin() + 1, first_named}};
    auto value = first_named;
    for (const std::string& keyword : call.keywords) {
      if (keyword != kUnpacked) {
        arguments.named.emplace_back(keyword, *value++);
        continue;
      }
      if (!value->is<Dict>()) value->unexpected("a mapping after **");
      for (const auto& [name, member] : (value++)->as<Dict>()->entries()) {
        arguments.named.emplace_back(name.string(), member);
      }
    }
    return arguments;
  }

  HandlingLimit limit_;
  std::shared_ptr<Scope> scope_ = std::make_shared<Scope>();
  std::vector<Namespace> namespaces_;
  std::string out_;
  size_t line_ = 1;
  size_t steps_ = 0;
  size_t depth_ = 0;
};

}  // namespace

Template::Template(std::string_view source)
    : body_(std::make_shared<const std::vector<Statement>>(parse(source))) {}

std::string Template::render(const Json& variables) const {
  return Interpreter().render(*body_, variables);
}

}  // namespace isoline::text::jinja
