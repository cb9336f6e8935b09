#include "cli/model_report.h"

#include <fmt/format.h>

#include <set>

#include "base/json.h"
#include "base/machine.h"
#include "base/strings.h"
#include "loading/executor/setup.h"
#include "measure/traffic.h"

namespace isoline::cli {
namespace {

size_t count_parameters(const loading::ModelSource& source, bool of_encoder) {
  size_t count = 0;
  for (const auto& entry : source.taken.weights) {
    const auto holds = [&](std::string_view module) {
      return has_dotted_part(entry.first, module);
    };
    if (std::ranges::any_of(source.model.encoder_modules, holds) == of_encoder && !holds("mtp"))
      count += entry.second.rows() * entry.second.columns();
  }
  return count;
}

Json describe_sizes(const loading::ModelSource& source) {
  const models::Model& model = source.model;
  const graph::Graph& graph = model.graph;
  Json sizes = {{"parameters", count_parameters(source, /*of_encoder=*/false)}};
  for (const graph::Node& node : graph.nodes) {
    if (node.layer) sizes["layers"] = *node.layer + 1;
    if (node.as<graph::Embedding>() != nullptr && !sizes.contains("hidden_size")) {
      sizes["hidden_size"] = graph.values[node.output].width;
    }
    if (node.name.ends_with(".mlp.up_proj")) sizes["mlp_size"] = graph.values[node.output].width;
    if (const auto* route = node.as<graph::TopKRouter>()) sizes["experts_per_token"] = route->top_k;
    if (const auto* dispatch = node.as<graph::Dispatch>()) {
      sizes["experts"] = dispatch->experts->size();
      sizes["expert_size"] = matrix_of(dispatch->experts->front())->rows();
    }
    if (const auto* delta = node.as<graph::GatedDelta>()) {
      sizes["recurrent_layers"] = sizes.value("recurrent_layers", 0) + 1;
      sizes["recurrent_heads"] = delta->value_heads();
    }
    if (const auto* attention = node.as<graph::Attention>()) {
      sizes["heads"] = attention->heads;
      sizes["kv_heads"] = graph.caches[attention->cache].heads;
      sizes["head_size"] = graph.caches[attention->cache].head_size;
    }
  }
  if (model.encoder) sizes["vision_parameters"] = count_parameters(source, /*of_encoder=*/true);
  sizes["vocabulary"] = graph.vocabulary_size();
  sizes["positions"] = model.max_positions;
  return sizes;
}

// Each layer, or each matrix outside the layers, with how it is stored.
struct Part {
  std::string name;
  std::optional<size_t> layer;
  std::set<std::string> formats;
};

std::vector<Part> parts_of(const graph::Graph& graph) {
  std::vector<Part> parts;
  std::set<std::string> seen;
  for (const graph::Node* each : graph::all_nodes(graph)) {
    const graph::Node& node = *each;
    const graph::Weight* matrix = graph::matrix_of(node);
    const auto* attention = node.as<graph::Attention>();
    if (matrix == nullptr && (attention == nullptr || !attention->window)) continue;
    if (parts.empty() || !node.layer || parts.back().layer != node.layer) {
      parts.push_back({node.name, node.layer});
    }
    std::set<std::string>& formats = parts.back().formats;
    if (matrix == nullptr) {
      formats.insert(fmt::format("sliding window of {}", *attention->window));
    } else {
      formats.insert(matrix->format());
      if (!seen.insert(matrix->name()).second) formats.insert("tied to " + matrix->name());
    }
  }
  return parts;
}

Json describe_formats(const models::Model& model) {
  std::vector<Part> parts = parts_of(model.graph);
  if (model.encoder) {
    Part& encoder = parts.emplace_back(Part{"vision tower"});
    for (Part& part : parts_of(model.encoder->graph)) encoder.formats.merge(part.formats);
  }
  Json groups = Json::array();
  for (size_t first = 0, last = 0; first < parts.size(); first = ++last) {
    const Part& part = parts[first];
    while (part.layer && last + 1 < parts.size() && parts[last + 1].layer &&
           parts[last + 1].formats == part.formats) {
      ++last;
    }
    std::string name = part.name;
    if (part.layer) {
      name = last == first ? fmt::format("layer {}", *part.layer)
                           : fmt::format("layers {}-{}", *part.layer, *parts[last].layer);
    }
    groups.push_back(
        {{"group", name}, {"format", fmt::format("{}", fmt::join(part.formats, ", "))}});
  }
  return groups;
}

Json describe_memory(const loading::ModelSource& source, const loading::Options& options) {
  loading::ShardPlacement placement = loading::ShardPlacement::whole(options);
  const bool is_gpu = options.device.kind == backends::DeviceOptions::Kind::kCuda;
  if (is_gpu) placement.open_early();
  const loading::MemoryEstimate estimate(source, options, placement);
  const backends::Footprint& footprint = estimate.footprint;
  const size_t length = options.max_model_len.value_or(source.model.max_positions);
  const size_t cache =
      options.max_num_seqs * estimate.capacity.blocks_for(length) * footprint.per_block;
  const size_t total = footprint.weights + footprint.workspace + cache;
  const size_t available =
      is_gpu ? loading::usable_memory(source, options, placement) : available_memory();
  Json memory = {{"dtype", name_of(source.dtype)},
                 {"length", length},
                 {"sequences", options.max_num_seqs},
                 {"weights", footprint.weights},
                 {"workspace", footprint.workspace},
                 {"cache", cache},
                 {"total", total},
                 {"available", available},
                 {"fits", total <= available}};
  if (is_gpu) memory["gpu"] = placement.devices->gpu;
  if (footprint.on_host > 0) memory["on_host"] = footprint.on_host;
  return memory;
}

// As if each were a process, on a machine of its own.
Json describe_ranks(const loading::ModelSource& source, const loading::Options& options) {
  const loading::ShardPlacement whole = loading::ShardPlacement::whole(options);
  const graph::Layout layout = whole.layout;
  const backends::Rounding rounding =
      whole.device->rounding(loading::language_options(source, options, {}, 0));
  Json ranks = Json::array();
  for (size_t rank = 0; rank < layout.ranks() && layout.ranks() > 1; ++rank) {
    const backends::Footprint own =
        loading::MemoryEstimate(source, options, {whole.device, layout, {rank, 1}}).footprint;
    const measure::Traffic traffic(source.model.graph, layout, rank, rounding);
    ranks.push_back({{"weights", own.weights},
                     {"cache_per_token", own.per_block * source.model.graph.cache_groups.size() /
                                             backends::kBlockTokens},
                     {"exchanges_per_token", traffic.exchanges},
                     {"read_per_token", traffic.bytes_read},
                     {"bytes_per_token", traffic.bytes_sent}});
  }
  return ranks;
}

}  // namespace

Json describe_model(const loading::ModelSource& source, const loading::Options& options) {
  return {{"model", options.model},
          {"family", source.model.family},
          {"sizes", describe_sizes(source)},
          {"formats", describe_formats(source.model)},
          {"set_aside", source.set_aside},
          {"ranks", describe_ranks(source, options)},
          {"memory", describe_memory(source, options)}};
}

}  // namespace isoline::cli
