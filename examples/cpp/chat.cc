#include <isoline/isoline.h>

#include <iostream>

// chat MODEL [FLAGS OF isoline serve]
int main(int argc, char** argv) try {
  if (argc < 2) throw std::invalid_argument("name a model");
  const isoline::Llm llm(argv[1], {argv + 2, argv + argc});
  const isoline::Completion reply = llm.chat(
      {{"user", "What is the capital of France?"}}, {.temperature = 0, .max_tokens = 32},
      [](std::string_view text) { return static_cast<bool>(std::cout << text << std::flush); });
  std::cout << "\n(" << reply.tokens.size() << " tokens)\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
