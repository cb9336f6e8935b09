#pragma once

#include <chrono>
#include <thread>

namespace isoline {

// Polls for a few microseconds, then offers the core to any thread that is waiting for it.
template <typename Condition>
bool spin_briefly(const Condition& holds) {
  constexpr int kPolls = 128;
  for (int i = 0; i < kPolls; ++i) {
    if (holds()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

// Polls for longer than the pause between two steps, and far shorter than that between requests.
template <typename Condition>
bool spin_before_sleeping(const Condition& holds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
  do {
    if (spin_briefly(holds)) return true;
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace isoline
