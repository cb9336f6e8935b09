#include "api/response_store.h"

#include <gtest/gtest.h>

namespace isoline::api {
namespace {

TEST(ResponseStoreTest, ANewResponseIsKeptEvenIfItIsTheLargest) {
  ResponseStore store(100);
  store.put({1, "b"}, {.response = std::string(36, ' ')});
  store.put({2, "c"}, {.response = std::string(35, ' ')});
  store.put({0, "a"}, {.response = std::string(40, ' ')});
  EXPECT_TRUE(store.find({0, "a"}));
  EXPECT_FALSE(store.find({1, "b"}));
  EXPECT_TRUE(store.find({2, "c"}));
}

TEST(ResponseStoreTest, AResponseThatSettlesIsKeptEvenIfItIsTheOldest) {
  ResponseStore store(100);
  store.put({0, "running"}, {.response = " ", .cancel = [] {}});
  store.put({0, "later"}, {.response = std::string(60, ' ')});
  ASSERT_TRUE(store.settle({0, "running"}, {.response = std::string(50, ' ')}));
  EXPECT_TRUE(store.find({0, "running"}));
  EXPECT_FALSE(store.find({0, "later"}));
}

}  // namespace
}  // namespace isoline::api
