#include "text/stop_strings.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace isoline::text {
namespace {

using Stops = std::vector<std::string>;

struct Outcome {
  std::string shown;
  std::optional<std::string> matched;
};

// The definition, with the whole text at hand.
Outcome cut_at_first_stop(std::string_view text, const Stops& stops, bool keep_stop) {
  for (size_t end = 1; end <= text.size(); ++end) {
    for (const std::string& stop : stops) {
      if (!text.substr(0, end).ends_with(stop)) continue;
      return {std::string(text.substr(0, keep_stop ? end : end - stop.size())), stop};
    }
  }
  return {std::string(text), std::nullopt};
}

// Few letters make for many overlaps and false starts.
std::string random_text(std::mt19937& random, size_t longest) {
  std::string text(1 + random() % longest, 0);
  for (char& letter : text) letter = "abc"[random() % 3];
  return text;
}

TEST(StopStrings, AStopSpreadOverPiecesNeverShows) {
  StopStrings stops({"Question:"}, false);
  EXPECT_EQ(stops.push("Yes. Que"), "Yes. ");
  EXPECT_EQ(stops.push("stion"), "");
  EXPECT_EQ(stops.push(": why"), "");
  EXPECT_EQ(stops.matched(), "Question:");
  EXPECT_EQ(stops.finish(), "");
}

TEST(StopStrings, AFalseStartIsReleasedOnceItIsKnown) {
  StopStrings stops({"Question:"}, false);
  EXPECT_EQ(stops.push("Que"), "");
  EXPECT_EQ(stops.push("ue Qu"), "Queue ");
  EXPECT_EQ(stops.finish(), "Qu");
  EXPECT_EQ(stops.matched(), std::nullopt);
}

TEST(StopStrings, ACharacterThatSharesBytesWithAStopIsShownWhole) {
  StopStrings stops({"你们"}, false);
  EXPECT_EQ(stops.push("你"), "");
  EXPECT_EQ(stops.push("他佢"), "你他佢");
}

// What is shown cannot be taken back, so equality at the end means that nothing leaked on the way.
TEST(StopStrings, TheOutcomeDoesNotDependOnHowTheTextIsCut) {
  std::mt19937 random(1);
  for (int round = 0; round < 50'000; ++round) {
    Stops stops(random() % 4);
    std::ranges::generate(stops, [&] { return random_text(random, 5); });
    const std::string text = random_text(random, 20);
    const bool keep_stop = round % 2 == 0;

    StopStrings filter(stops, keep_stop);
    std::string shown;
    for (size_t done = 0, size = 0; done < text.size() && !filter.matched(); done += size) {
      size = random() % 7;
      shown += filter.push(text.substr(done, size));
    }
    shown += filter.finish();

    const Outcome expected = cut_at_first_stop(text, stops, keep_stop);
    ASSERT_EQ(shown, expected.shown) << text << " with " << testing::PrintToString(stops);
    ASSERT_EQ(filter.matched(), expected.matched) << text;
  }
}

TEST(StopStrings, NoneMatchesBeforeTheAnswer) {
  for (const auto& [reasoning, text, expected] :
       {std::tuple(Reasoning::kOpen, "a\nthink</think>\n\nb\nc", "a\nthink</think>\n\nb"),
        {Reasoning::kIfOpened, "<think>\n</think>b think", "<think>\n</think>b "},
        {Reasoning::kIfOpened, "<thinker", "<"}}) {
    StopStrings filter({"\n", "think"}, false, reasoning);
    std::string shown;
    for (const char* at = text; *at != 0 && !filter.matched(); ++at) shown += filter.push({at, 1});
    EXPECT_EQ(shown + filter.finish(), expected);
  }
}

}  // namespace
}  // namespace isoline::text
