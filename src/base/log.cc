#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <utf8proc.h>

#include <atomic>
#include <string>

#include "base/json.h"

namespace isoline::log {
namespace {

std::atomic<bool> writes_json = false;

spdlog::logger& logger() {
  static spdlog::logger instance = [] {
    spdlog::logger made("isoline", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
    made.set_pattern("%H:%M:%S.%e %^%l%$ %v");
    return made;
  }();
  return instance;
}

spdlog::level::level_enum translate(Level level) {
  if (level == Level::kInfo) return spdlog::level::info;
  return level == Level::kWarning ? spdlog::level::warn : spdlog::level::err;
}

// Controls, line separators and invisible formatting can forge a line or reorder one. The two
// joiners cannot, and Persian and emoji need them.
bool is_harmless(utf8proc_int32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return code == 0x200C || code == 0x200D ||
         (category != UTF8PROC_CATEGORY_CC && category != UTF8PROC_CATEGORY_CF &&
          category != UTF8PROC_CATEGORY_ZL && category != UTF8PROC_CATEGORY_ZP);
}

}  // namespace

void set_threshold(Level level) { logger().set_level(translate(level)); }

void use_json() {
  writes_json = true;
  logger().set_pattern(R"({"asctime":"%Y-%m-%dT%H:%M:%S.%e%z","name":"%n","process":%P,%v})");
}

void write(Level level, std::string_view message, std::string_view fields) {
  std::string line;
  while (!message.empty()) {
    const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(message.data());
    utf8proc_int32_t code = 0;
    const utf8proc_ssize_t found = utf8proc_iterate(bytes, std::ssize(message), &code);
    const size_t size = found > 0 ? found : 1;
    if (found > 0 && is_harmless(code)) {
      line += message.substr(0, size);
    } else {
      line += size == 1 ? fmt::format("\\x{:02x}", *bytes) : fmt::format("\\u{{{:04x}}}", code);
    }
    message.remove_prefix(size);
  }
  if (writes_json) {
    constexpr std::array kNames{"INFO", "WARNING", "ERROR"};
    line = fmt::format(R"("levelname":"{}","message":{}{})", kNames.at(static_cast<size_t>(level)),
                       to_text(line), fields);
  }
  logger().log(translate(level), spdlog::string_view_t(line));
}

}  // namespace isoline::log
