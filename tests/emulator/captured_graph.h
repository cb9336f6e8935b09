#pragma once

#include <algorithm>
#include <cstdint>
#include <set>
#include <vector>

namespace isoline::emulator {

// What stream capture records: tasks, and which of them wait for which.
template <typename Task>
class CapturedGraph {
 public:
  using Nodes = std::set<size_t>;

  size_t add(Task task, const Nodes& after) {
    for (const size_t earlier : after) nodes_[earlier].followers.push_back(nodes_.size());
    nodes_.push_back({std::move(task), after.size(), longest_chain(after) + 1, {}});
    return nodes_.size() - 1;
  }

  // Of tasks that wait for each other, up to and including one of these.
  size_t longest_chain(const Nodes& ends) const {
    size_t longest = 0;
    for (const size_t end : ends) longest = std::max(longest, nodes_[end].chain);
    return longest;
  }

  // Whether whoever waits for these has waited for all.
  bool ends_in(const Nodes& ends) const {
    for (size_t i = 0; i < nodes_.size(); ++i) {
      if (nodes_[i].followers.empty() && !ends.contains(i)) return false;
    }
    return true;
  }

  struct Turn {
    Task task;
    uint64_t unordered;  // Bit i says that it does not wait for the task i + 1 turns before it.
  };

  // Of the tasks that could run next, it takes the one that was added first, or else last.
  std::vector<Turn> in_order(bool takes_last) const {
    std::vector<size_t> waits;
    Nodes ready;
    for (const Node& node : nodes_) {
      if (node.waits == 0) ready.insert(waits.size());
      waits.push_back(node.waits);
    }
    std::vector<Turn> turns;
    std::vector<uint64_t> unordered(nodes_.size());
    while (!ready.empty()) {
      const size_t next = ready.extract(takes_last ? --ready.end() : ready.begin()).value();
      turns.push_back({nodes_[next].task, unordered[next]});
      for (uint64_t& bits : unordered) bits = bits << 1U | 1U;
      for (const size_t follower : nodes_[next].followers) {
        unordered[follower] &= turns.back().unordered << 1U;
        if (--waits[follower] == 0) ready.insert(follower);
      }
    }
    return turns;
  }

 private:
  struct Node {
    Task task;
    size_t waits;
    size_t chain;
    std::vector<size_t> followers;
  };

  std::vector<Node> nodes_;
};

}  // namespace isoline::emulator
