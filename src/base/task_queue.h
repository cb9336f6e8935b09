#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace isoline {

// Runs tasks in the order given, on a few threads that are started as they are needed.
class TaskQueue {
 public:
  TaskQueue(size_t threads, size_t most_waiting) : most_threads_(threads), room_(most_waiting) {}
  TaskQueue(const TaskQueue&) = delete;
  TaskQueue& operator=(const TaskQueue&) = delete;
  ~TaskQueue() { stop(); }

  // False if too many are waiting. A task must not throw.
  bool try_post(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    if (tasks_.size() >= room_) return false;
    tasks_.push_back(std::move(task));
    if (threads_.size() < most_threads_) threads_.emplace_back([this] { serve(); });
    wake_.notify_one();
    return true;
  }

  // Drops the tasks that wait, and waits for those that run.
  void stop() {
    {
      const std::lock_guard lock(mutex_);
      room_ = 0;
      tasks_.clear();
    }
    wake_.notify_all();
    threads_.clear();
  }

 private:
  void serve() {
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      wake_.wait(lock, [&] { return room_ == 0 || !tasks_.empty(); });
      if (room_ == 0) return;
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  size_t most_threads_;
  std::mutex mutex_;
  std::condition_variable wake_;
  size_t room_;  // None once it has stopped.
  std::deque<std::function<void()>> tasks_;
  std::vector<std::jthread> threads_;
};

}  // namespace isoline
