#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// isoline's public C++ API. A wrong argument throws std::invalid_argument, and any other failure
// std::runtime_error. The message names the cause.
namespace isoline {

// What is left empty comes from the model's generation_config.json.
struct Sampling {
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<int64_t> top_k;
  std::optional<int64_t> seed;
  std::optional<size_t> max_tokens;  // Else until the model stops, or its context is full.
  std::vector<std::string> stop;
  std::string json_schema;  // If not empty, the reply follows it.
  std::string adapter;      // A name from --lora-modules; empty for the base model.
};

struct Message {
  std::string role;
  std::string content;
};

struct Completion {
  std::string text;
  std::vector<int32_t> tokens;
  bool stopped = false;  // By itself or at a stop string, and not at a limit or by the caller.
};

// Gets each piece of a reply, on the calling thread. Returns whether to go on.
using OnText = std::function<bool(std::string_view text)>;

// A loaded model. Calls from several threads are batched together.
class __attribute__((visibility("default"))) Llm {
 public:
  // `model` is a folder or a name on the hub, and `flags` are those of `isoline serve`.
  explicit Llm(const std::string& model, std::vector<std::string> flags = {});
  Llm(Llm&&) noexcept;
  Llm& operator=(Llm&&) noexcept;
  ~Llm();

  Completion generate(std::string_view prompt, const Sampling& sampling = {},
                      const OnText& on_text = {}) const;
  Completion chat(const std::vector<Message>& messages, const Sampling& sampling = {},
                  const OnText& on_text = {}) const;

 private:
  struct __attribute__((visibility("hidden"))) State;
  std::unique_ptr<State> state_;
};

}  // namespace isoline
