#include "measure/statistics.h"

#include <gtest/gtest.h>

namespace isoline::measure {
namespace {

TEST(Samples, PercentilesInterpolateAsNumPyDoes) {
  Samples samples;
  for (const double value : {8, 1, 4, 2}) samples.add(value);
  EXPECT_EQ(samples.min(), 1);
  EXPECT_EQ(samples.max(), 8);
  EXPECT_EQ(samples.mean(), 3.75);
  EXPECT_EQ(samples.median(), 3);
  EXPECT_DOUBLE_EQ(samples.percentile(90), 6.8);
  EXPECT_EQ(samples.percentile(100), 8);
}

TEST(Samples, OneIsEveryPercentile) {
  Samples samples;
  samples.add(5);
  for (const double percent : {0, 50, 100}) EXPECT_EQ(samples.percentile(percent), 5);
}

}  // namespace
}  // namespace isoline::measure
