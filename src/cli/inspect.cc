#include <fmt/format.h>

#include <iostream>
#include <map>

#include "base/json.h"
#include "base/memory.h"
#include "cli/command.h"
#include "cli/model_report.h"
#include "config/engine_flags.h"
#include "loading/executor/device_choice.h"

namespace isoline::cli {
namespace {

constexpr size_t kNamesShown = 8;  // Of the tensors set aside for one reason.

void print(const Json& report) {
  const auto line = [](std::string_view name, const auto& value) {
    std::cout << fmt::format("  {:<23} {}\n", name, value);
  };
  const auto text = [](const Json& value) { return value.get<std::string>(); };
  std::cout << fmt::format("{}\n", text(report["model"]));
  line("family", text(report["family"]));
  for (const auto& [name, size] : report["sizes"].items()) {
    line(name, fmt::group_digits(size.get<size_t>()));
  }

  std::cout << "\nFormats\n";
  for (const Json& group : report["formats"]) line(text(group["group"]), text(group["format"]));
  std::cout << fmt::format("\nTensors set aside: {}\n", report["set_aside"].size());
  std::map<std::string, size_t> counts;  // By reason.
  for (const auto& [name, reason] : report["set_aside"].items()) {
    if (++counts[text(reason)] <= kNamesShown)
      std::cout << fmt::format("  {}: {}\n", name, text(reason));
  }
  for (const auto& [reason, count] : counts) {
    if (count > kNamesShown)
      std::cout << fmt::format("  and {} more: {}\n", count - kNamesShown, reason);
  }

  if (!report["ranks"].empty()) std::cout << "\nRanks\n";
  for (size_t rank = 0; const Json& own : report["ranks"]) {
    const auto bytes = [&](const char* key) { return format_bytes(own[key].get<size_t>()); };
    line(std::to_string(rank++),
         fmt::format("{} of weights; a token takes {} of cache and {} exchanges, and it sends {}",
                     bytes("weights"), bytes("cache_per_token"),
                     to_text(own["exchanges_per_token"]), bytes("bytes_per_token")));
  }

  const Json& memory = report["memory"];
  std::cout << fmt::format("\nMemory for {} x {} tokens in {}\n", to_text(memory["sequences"]),
                           to_text(memory["length"]), text(memory["dtype"]));
  for (const char* name : {"weights", "workspace", "cache", "total", "available"}) {
    line(name, format_bytes(memory[name].get<size_t>()));
  }
  if (memory.contains("on_host")) line("experts on the CPU", format_bytes(memory["on_host"]));
  std::cout << fmt::format("\nIt {} on {}.\n", memory["fits"].get<bool>() ? "fits" : "does not fit",
                           memory.contains("gpu") ? "the " + text(memory["gpu"]) : "this machine");
}

class Inspect final : public Command {
 public:
  std::string name() const override { return "inspect"; }
  std::string summary() const override {
    return "Show what a checkpoint holds, and the memory it needs";
  }

  Flags flags() override {
    options_.max_num_seqs = 1;
    return config::join(
        {config::engine_flags(options_),
         {{"--json", "", "Print JSON", [&](const std::string&) { json_ = true; }}}});
  }

  int run() override {
    config::require_model(options_);
    // A plug-in's needs are estimated without the plug-in.
    if (!options_.device_traits().has_static_shapes && !options_.device.plugin) {
      loading::choose_device(options_);
      loading::prefer_gpu(options_);
    }
    const loading::ModelSource source(options_, checkpoint::Contents::kHeaders);
    const Json report = describe_model(source, options_);
    if (json_) {
      std::cout << to_text(report, 2) << '\n';
    } else {
      print(report);
    }
    return 0;
  }

 private:
  loading::Options options_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> inspect_command() { return std::make_unique<Inspect>(); }

}  // namespace isoline::cli
