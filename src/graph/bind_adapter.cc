#include "graph/bind_adapter.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/adapter/modules.h"
#include "graph/dora.h"
#include "graph/stacked_lora.h"

namespace isoline::graph {
namespace {

using Module = checkpoint::AdapterModule;
using checkpoint::without_wrappers;

class Binder {
 public:
  Binder(const Graph& graph, const checkpoint::PeftConfig& config, ThreadPool& pool,
         std::optional<DType> rounding)
      : graph_(graph), config_(config), pool_(pool), rounding_(rounding) {}

  Adapter run(const checkpoint::HeldTensors& tensors) {
    if (tensors.empty()) fail("it holds no tensors");
    auto modules = checkpoint::group_by_module(tensors);
    const auto module_of = [&](const Node& node) {
      const auto found = modules.find(without_wrappers(node.name));
      return found != modules.end() ? &found->second : nullptr;
    };
    // First, since a base weight that is stored for one node also holds for those tied to it.
    for (const Node& node : graph_.nodes) {
      if (Module* module = module_of(node)) take_base_weight(node, *module);
    }
    for (const Node* node : all_nodes(graph_)) take_trained_rows(*node, module_of(*node));
    check_trained_rows_are_found();
    for (const Node* node : all_nodes(graph_)) {
      LoraDelta delta = bind(*node, module_of(*node));
      if (delta.weight || delta.bias || delta.low_rank) adapter_.deltas.emplace(node->name, delta);
    }
    std::string wrappers = "model.";
    for (const auto& [name, module] : modules) {
      if (name.starts_with("layers.") && module.path.ends_with(name))
        wrappers = module.path.substr(0, module.path.size() - name.size());
    }
    const std::map<std::string, LoraDelta> stacked =
        bind_stacked_experts(graph_, config_, wrappers, modules);
    for (const auto& [name, module] : modules) module.check_all_taken();
    // To peft, experts are linears only in the releases of transformers that do not stack them.
    const bool has_single_experts = std::ranges::any_of(graph_.nodes, [&](const Node& node) {
      return !experts_of(node.op).empty() && adapter_.affects(node);
    });
    for (const Node& node : graph_.nodes) {
      check_nothing_is_missing(node, wrappers);
      if (!has_single_experts) continue;
      for (const Node& expert : experts_of(node.op)) check_nothing_is_missing(expert, wrappers);
    }
    for (const auto& [name, delta] : stacked) {
      if (!adapter_.deltas.emplace(name, delta).second) fail("it adapts {} in two ways", name);
    }
    if (adapter_.deltas.empty()) fail("it changes nothing in this model");
    check_tying();
    return std::move(adapter_);
  }

 private:
  // peft saves a whole embedding or head beside its adapter, in case the training changed it.
  void take_base_weight(const Node& node, Module& module) {
    const Weight* own = matrix_of(node);
    if (own == nullptr) return;
    const std::optional<Weight> stored =
        module.take_if_present("base_layer.weight", {own->rows(), own->columns()});
    if (stored && !checkpoint::same_values(*stored, *own))
      base_weights_.insert_or_assign(own->name(), *stored);
  }

  // Despite their name, these values replace the rows. A tied head without any of its own has the
  // embedding's.
  void take_trained_rows(const Node& node, Module* module) {
    constexpr const char* kPart = "trainable_tokens_delta";
    const Weight* own = matrix_of(node);
    if (own == nullptr) return;
    const Node& embedding = graph_.nodes.front();
    const bool follows =
        trained_.contains(embedding.name) && own->name() == matrix_of(embedding)->name();
    const std::vector<size_t>* rows = config_.trained_rows(node.name);
    const std::vector<size_t>* inherited = follows ? config_.trained_rows(embedding.name) : nullptr;
    if (rows == nullptr) rows = inherited;
    if (rows == nullptr) return;
    if (module == nullptr || !module->has(kPart)) {
      if (!follows || *rows != *inherited) {
        fail("its config has trainable_token_indices for {}, but it has no tensors for that",
             node.name);
      }
      trained_.emplace(node.name, trained_.at(embedding.name));
      return;
    }
    if (std::ranges::any_of(*rows, [&](size_t row) { return row >= own->rows(); }))
      fail("its trainable_token_indices go beyond the {} rows of {}", own->rows(), node.name);
    const Weight& base = base_weights_.contains(own->name()) ? base_weights_.at(own->name()) : *own;
    trained_.emplace(node.name,
                     base.with_rows(*rows, module->take(kPart, {rows->size(), own->columns()})));
  }

  void check_trained_rows_are_found() const {
    for (const auto& [ending, rows] : config_.trained_tokens) {
      const auto is_named = [suffix = without_wrappers(ending)](const auto& entry) {
        return entry.first.ends_with(suffix);
      };
      if (std::ranges::none_of(trained_, is_named))
        fail("its trainable_token_indices name {}, which this model does not have", ending);
    }
  }

  LoraDelta bind(const Node& node, Module* module) {
    LoraDelta delta;
    const Weight* own = matrix_of(node);
    if (own != nullptr && base_weights_.contains(own->name()))
      delta.weight = base_weights_.at(own->name());
    if (trained_.contains(node.name)) delta.weight = trained_.at(node.name);
    if (module == nullptr) return delta;
    if (node.as<HeadLinear>() != nullptr) {
      fail("it adapts {}, which latent attention does not run as a linear layer", module->path);
    }
    if (const auto* norm = node.as<Norm>()) {
      delta.weight = module->take_if_present("weight", {norm->weight.columns()});
      if (norm->bias) delta.bias = module->take_if_present("bias", {norm->weight.columns()});
    }
    if (own == nullptr) return delta;

    if (auto saved = module->take_if_present("weight", {own->rows(), own->columns()}))
      delta.weight = std::move(saved);
    if (config_.fan_in_fan_out && delta.weight && node.layer) {
      fail("it stores all of {}, which is not supported with fan_in_fan_out", module->path);
    }
    const auto* linear = node.as<Linear>();
    if (linear != nullptr && linear->bias)
      delta.bias = module->take_if_present("bias", {own->rows()});
    if (!module->has("lora_A") && !module->has("lora_B")) return delta;

    if (node.layer && !config_.targets(module->path, node.layer) &&
        !config_.targets_parameter(module->path + ".weight")) {
      fail("it has tensors for {}, which its config does not target", module->path);
    }
    delta.low_rank = low_rank(delta.weight.value_or(*own), linear == nullptr, *module);
    if (linear != nullptr && config_.lora_bias) {
      const std::optional<Weight>& base = delta.bias ? delta.bias : linear->bias;
      Matrix bias = module->take("lora_B.bias", {own->rows()}).read_rows(0, 1);
      const std::vector<float> before = base ? base->read_all() : std::vector<float>(own->rows());
      for (size_t i = 0; i < before.size(); ++i)
        bias.row(0)[i] = before[i] + delta.low_rank->scale * bias.row(0)[i];
      delta.bias = checkpoint::weight_of(node.name + ".bias", std::move(bias));
    }
    return delta;
  }

  LowRank low_rank(const Weight& base, bool is_table, Module& module) {
    const std::string parameter = module.path + ".weight";
    const std::string& key = config_.targets_parameter(parameter) ? parameter : module.path;
    const size_t rank = config_.rank(key);
    if (rank == 0) fail("its config gives {} a rank of 0", module.path);
    const size_t inputs = is_table ? base.rows() : base.columns();
    const size_t outputs = is_table ? base.columns() : base.rows();
    Weight down = module.take("lora_A", {rank, inputs});
    if (is_table) down = checkpoint::weight_of(down.name(), transposed(down.read_rows(0, rank)));
    const Weight up = module.take("lora_B", {outputs, rank});
    LowRank result{down, up, static_cast<float>(config_.scale(key))};
    if (config_.use_dora) {
      result.gains = dora_gains(rounding_ ? base.rounded_to(*rounding_) : base, result, is_table,
                                module.take("lora_magnitude_vector", {outputs}).read_all(), pool_);
    }
    return result;
  }

  // The config's patterns know the names in the class that was trained.
  void check_nothing_is_missing(const Node& node, const std::string& wrappers) const {
    const std::string bare(without_wrappers(node.name));
    const std::string module = bare == node.name ? bare : wrappers + bare;
    const LoraDelta* delta = adapter_.find(node);
    if (delta != nullptr && delta->weight && !trained_.contains(node.name)) return;
    const bool is_matrix = matrix_of(node) != nullptr;
    if ((is_matrix || node.as<Norm>() != nullptr) && config_.saves_whole(module)) {
      fail("its config lists {} in modules_to_save, but it has no tensors for that", module);
    }
    // In transformers 5 a router is no linear, so target_modules need not have reached it.
    const bool is_router = module.ends_with(".mlp.gate") || module.ends_with(".mlp.router");
    const bool is_targeted = config_.targets_parameter(module + ".weight") ||
                             (!is_router && config_.targets(module, node.layer));
    if (is_matrix && (delta == nullptr || !delta->low_rank) && is_targeted) {
      fail("its config targets {}, but it has no tensors for that; is it another model's?", module);
    }
  }

  // With this setting peft makes the tied head follow the embedding, whether or not it saves both.
  void check_tying() const {
    const Node& first = graph_.nodes.front();
    const Node& last = graph_.head();
    if (!config_.ensure_weight_tying || matrix_of(first) == nullptr || matrix_of(last) == nullptr ||
        matrix_of(first)->name() != matrix_of(last)->name())
      return;
    if (trained_.contains(last.name) && adapter_.find(first) == nullptr) return;
    if ((adapter_.find(first) == nullptr) != (adapter_.find(last) == nullptr)) {
      fail("ensure_weight_tying is set, but it has tensors for only one of {} and {}", first.name,
           last.name);
    }
  }

  const Graph& graph_;
  const checkpoint::PeftConfig& config_;
  ThreadPool& pool_;
  std::optional<DType> rounding_;
  std::map<std::string, Weight> base_weights_;  // By the name of the one that each replaces.
  std::map<std::string, Weight> trained_;       // By node: its weight, with the trained rows.
  Adapter adapter_;
};

}  // namespace

Adapter bind_adapter(const Graph& graph, const checkpoint::PeftConfig& config,
                     const checkpoint::HeldTensors& tensors, ThreadPool& pool,
                     std::optional<DType> rounding) {
  return Binder(graph, config, pool, rounding).run(tensors);
}

}  // namespace isoline::graph
