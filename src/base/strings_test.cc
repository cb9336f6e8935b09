#include "base/strings.h"

#include <gtest/gtest.h>

namespace isoline {
namespace {

// As urllib.parse.unquote gives them.
TEST(StringsTest, AStrayPercentSignStays) {
  EXPECT_EQ(percent_decode("a%20b%2f"), "a b/");
  for (const char* text : {"100%_done", "%4z", "%-1", "%", "%4"})
    EXPECT_EQ(percent_decode(text), text);
}

}  // namespace
}  // namespace isoline
