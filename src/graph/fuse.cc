#include "graph/fuse.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

namespace isoline::graph {
namespace {

using Pattern = Group::Pattern;

class Fuser {
 public:
  explicit Fuser(const Graph& graph)
      : graph_(graph),
        readers_(readers_of(graph)),
        producers_(graph.values.size()),
        grouped_(graph.values.size(), false) {
    for (const Node& node : graph.nodes) producers_[node.output] = &node;
  }

  std::vector<Group> run() {
    for (const Node& node : graph_.nodes) {
      if (node.as<Attention>() != nullptr) fuse_attention(node);
      if (node.as<GatedDelta>() != nullptr) fuse_slices(node);
      if (const auto* glu = node.as<Glu>();
          glu != nullptr && std::isinf(glu->clamp) && glu->up_offset == 0) {
        fuse_gate<Linear>(node, Pattern::kGatedLinears);
        fuse_gate<Dispatch>(node, Pattern::kGatedDispatch);
      }
      if (node.as<Unary>() != nullptr) fuse_unary(node);
      if (node.as<Add>() != nullptr) {
        fuse_residual<Combine>(node, Pattern::kCombineAdd);
        fuse_residual<Linear>(node, Pattern::kLinearAdd);
      }
    }
    for (const Node& node : graph_.nodes) {
      if (grouped_[node.output]) continue;
      if (node.as<Linear>() != nullptr) {
        fuse_siblings(node);
      } else {
        emit(node, Pattern::kSingle, {&node});
      }
    }
    std::vector<Group> groups;
    groups.reserve(groups_.size());
    for (auto& [anchor, group] : groups_) groups.push_back(std::move(group));
    return groups;
  }

 private:
  // The producer of `value`, if it is a T and the value has one reader to be fused into.
  template <typename T>
  const Node* private_producer(ValueId value) const {
    const Node* node = producers_[value];
    return node->as<T>() != nullptr && readers_[value].size() == 1 ? node : nullptr;
  }

  void fuse_attention(const Node& attention) {
    const size_t head_size = graph_.caches[std::get<Attention>(attention.op).cache].head_size;
    std::vector<const Node*> nodes;
    for (ValueId value : attention.inputs) {
      const Node* rope = private_producer<Rope>(value);
      if (rope != nullptr && std::get<Rope>(rope->op).head_size != head_size) continue;
      if (rope != nullptr) value = rope->inputs[0];
      const Node* norm = private_producer<Norm>(value);
      if (norm != nullptr && std::get<Norm>(norm->op).kind == Norm::Kind::kRms &&
          std::get<Norm>(norm->op).weight.columns() == head_size) {
        nodes.push_back(norm);
      }
      if (rope != nullptr) nodes.push_back(rope);
    }
    nodes.push_back(&attention);
    emit(attention, Pattern::kAttention, std::move(nodes));
  }

  void fuse_slices(const Node& delta) {
    std::vector<const Node*> nodes;
    for (const ValueId input : delta.inputs) {
      if (const Node* slice = private_producer<Slice>(input)) nodes.push_back(slice);
    }
    nodes.push_back(&delta);
    emit(delta, Pattern::kGatedDelta, std::move(nodes));
  }

  template <typename Matmul>
  void fuse_gate(const Node& glu, Pattern pattern) {
    const Node* gate = private_producer<Matmul>(glu.inputs[0]);
    const Node* up = private_producer<Matmul>(glu.inputs[1]);
    if (gate != nullptr && up != nullptr && gate->inputs == up->inputs) {
      emit(glu, pattern, {gate, up, &glu});
    }
  }

  template <typename Matmul>
  void fuse_residual(const Node& add, Pattern pattern) {
    const Node* matmul = private_producer<Matmul>(add.inputs[1]);
    if (matmul == nullptr) matmul = private_producer<Matmul>(add.inputs[0]);
    if (matmul != nullptr && !grouped_[add.output]) emit(add, pattern, {matmul, &add});
  }

  // A router's linear stays with its siblings, which read the same input.
  void fuse_unary(const Node& unary) {
    const Node* linear = private_producer<Linear>(unary.inputs[0]);
    if (linear == nullptr || linear->as<Linear>()->is_router) return;
    emit(unary, Pattern::kLinearUnary, {linear, &unary});
  }

  void fuse_siblings(const Node& first) {
    std::vector<const Node*> siblings = readers_[first.inputs[0]];
    std::erase_if(siblings, [&](const Node* node) {
      return node->as<Linear>() == nullptr || grouped_[node->output];
    });
    emit(first, Pattern::kLinears, std::move(siblings));
  }

  // The group will run where `anchor` stands in the graph.
  void emit(const Node& anchor, Pattern pattern, std::vector<const Node*> nodes) {
    Group group{.pattern = pattern, .nodes = std::move(nodes)};
    for (const Node* node : group.nodes) {
      grouped_[node->output] = true;
      if (node == &anchor || pattern == Pattern::kLinears) group.outputs.push_back(node->output);
      for (const ValueId input : node->inputs) {
        if (group.producer(input) == nullptr && std::ranges::count(group.inputs, input) == 0) {
          group.inputs.push_back(input);
        }
      }
    }
    groups_.emplace(&anchor - graph_.nodes.data(), std::move(group));
  }

  const Graph& graph_;
  std::vector<std::vector<const Node*>> readers_;
  std::vector<const Node*> producers_;
  std::vector<bool> grouped_;  // By the node's output.
  std::map<ptrdiff_t, Group> groups_;
};

}  // namespace

const Node* Group::producer(ValueId value) const {
  const auto found = std::ranges::find(nodes, value, &Node::output);
  return found != nodes.end() ? *found : nullptr;
}

const Node& Group::principal(ValueId output) const {
  const bool ends_in_add = pattern == Pattern::kLinearAdd || pattern == Pattern::kCombineAdd;
  return ends_in_add ? *nodes.front() : *producer(output);
}

std::vector<const Node*> Group::projections_of(size_t expert) const {
  std::vector<const Node*> projections;
  for (const Node* node : nodes) {
    if (!experts_of(node->op).empty()) projections.push_back(&experts_of(node->op)[expert]);
  }
  return projections;
}

ValueId Group::residual() const {
  const std::vector<ValueId>& terms = nodes.back()->inputs;
  return terms[terms[0] == nodes.front()->output ? 1 : 0];
}

std::string Group::ops() const {
  std::string text;
  for (const Node* node : nodes) {
    const std::string_view name = name_of(node->op);
    if (text.find(name) == std::string::npos) text.append(text.empty() ? "" : " + ").append(name);
  }
  return text;
}

std::vector<Group> fuse(const Graph& graph) { return Fuser(graph).run(); }

std::map<ValueId, size_t> assign_buffers(const Graph& graph, const std::vector<Group>& groups,
                                         const std::set<const Group*>& overlapping) {
  std::map<ValueId, const Group*> last_reader;
  for (const Group& group : groups) {
    for (const ValueId input : group.inputs) last_reader[input] = &group;
  }
  last_reader[graph.logits] = last_reader[graph.hidden.value_or(graph.logits)] = nullptr;
  std::map<ValueId, size_t> buffers;
  std::vector<size_t> free;
  std::vector<size_t> released;  // By groups that may not have ended.
  size_t count = 0;
  for (const Group& group : groups) {
    if (!overlapping.contains(&group)) {
      std::ranges::copy(std::exchange(released, {}), std::back_inserter(free));
    }
    for (const ValueId output : group.outputs) {
      if (free.empty()) free.push_back(count++);
      buffers[output] = free.back();
      free.pop_back();
    }
    for (const ValueId input : group.inputs) {
      if (last_reader[input] == &group) released.push_back(buffers[input]);
    }
    for (const ValueId output : group.outputs) {
      if (!last_reader.contains(output)) released.push_back(buffers[output]);
    }
  }
  return buffers;
}

}  // namespace isoline::graph
