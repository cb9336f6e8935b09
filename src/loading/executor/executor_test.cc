#include "loading/executor/executor.h"

#include <gtest/gtest.h>

#include "support/temporary_folder.h"

namespace isoline::loading {
namespace {

TEST(Executor, ReplicasShareOneModelAndGiveTheSameBits) {
  const test::TemporaryFolder folder;
  folder.write("config.json", R"({
      "model_type": "llama", "vocab_size": 100, "hidden_size": 128, "intermediate_size": 128,
      "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 128})");
  Options options{.model = folder.path(), .dummy_weights = true, .threads = 1};
  auto first = std::make_unique<Executor>(options);

  std::filesystem::remove(folder.path() / "config.json");  // The second must not need it.
  options.parallel.tensor = 2;
  Executor second(options, first->model());
  EXPECT_EQ(&second.source(), &first->source());
  const std::string expected = first->results().logits;
  first.reset();
  EXPECT_EQ(second.results().logits, expected);
}

}  // namespace
}  // namespace isoline::loading
