#pragma once

#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

#include <sstream>
#include <vector>

namespace isoline::test {

// Runs a RapidCheck property inside a GoogleTest test. The cases are the same on every run, unless
// --gtest_random_seed asks for others.
template <typename Property>
void check_property(int cases, const Property& property) {
  rc::detail::TestParams params;
  params.seed = GTEST_FLAG_GET(random_seed);
  params.maxSuccess = cases;
  rc::detail::TestListenerAdapter silent;
  const rc::detail::TestResult result =
      rc::detail::checkProperty(rc::detail::toProperty(property), {}, params, silent, {});
  if (result.is<rc::detail::SuccessResult>()) return;
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  ADD_FAILURE() << message.str();
}

// Inside a property: a number from `low` to `high` inclusive, which shrinks toward `low`.
inline size_t pick(size_t low, size_t high) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1));
}

inline bool one_in(size_t chances) { return pick(1, chances) == chances; }

template <typename T>
T pick_from(const std::vector<T>& choices) {
  return choices[pick(0, choices.size() - 1)];
}

}  // namespace isoline::test
