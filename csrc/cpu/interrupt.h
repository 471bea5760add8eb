// Lets the caller stop a pass that is under way, as Ctrl-C does.
#pragma once

#include <atomic>
#include <cfenv>
#include <chrono>
#include <functional>
#include <thread>
#include <utility>

namespace varattn {

class Interrupt {
 public:
  // `wanted` is called about every 50 ms, and only on the thread that makes this object. It must
  // not throw. If it is empty, the pass cannot be stopped.
  explicit Interrupt(std::function<bool()> wanted = {}) : wanted_(std::move(wanted)) {
    std::fegetenv(&callers_mode_);
  }

  // Whether to stop. Any thread may ask. Once it is true it stays so, and the results mean nothing.
  bool poll();

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kPeriod{50};

  const std::function<bool()> wanted_;
  const std::thread::id caller_ = std::this_thread::get_id();
  std::fenv_t callers_mode_;  // of floating point, which `wanted` runs in
  Clock::time_point next_call_ = Clock::now() + kPeriod;
  std::atomic<bool> stopped_{false};
};

}  // namespace varattn
