// Runs a target on each file of a folder. A seed must be refused if its name starts with "refused",
// and else accepted, so that none stops at the door unnoticed.

#include "base/file.h"
#include "base/log.h"
#include "fuzz/driver/input.h"

int main(int count, char** arguments) {
  using namespace isoline;
  log::set_threshold(log::Level::kError);
  size_t passed = 0;
  size_t seeds = 0;
  try {
    fuzz::check(count == 2, "one folder is named");
    for (const auto& seed : std::filesystem::directory_iterator(arguments[1])) {
      const std::string name = seed.path().filename();
      fmt::print(stderr, "{}\n", name);
      const fuzz::Input input(read_text_file(seed));
      std::optional<std::string> refusal;
      try {
        fuzz::run(input);
      } catch (const Error& error) {
        refusal = error.what();
      }
      ++seeds;
      if (refusal.has_value() == name.starts_with("refused")) {
        ++passed;
      } else {
        log::error("{}: {}", name, refusal.value_or("it was accepted"));
      }
    }
  } catch (const std::exception& error) {
    log::error("{}", error.what());
    return 1;
  }
  return seeds > 0 && passed == seeds ? 0 : 1;
}
