#include "models/blocks/rotary.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/arithmetic.h"
#include "base/json.h"
#include "base/portable_math.h"
#include "models/blocks/config.h"

namespace isoline::models {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

constexpr std::array kKnownKeys{
    "rope_type", "type",      "rope_theta",       "partial_rotary_factor",
    "factor",    "finetuned", "low_freq_factor",  "high_freq_factor",
    "beta_fast", "beta_slow", "attention_factor", "original_max_position_embeddings",
    "truncate",  "mscale",    "mscale_all_dim",   "max_position_embeddings",
};

// Rounded to float32 at the points where transformers rounds, since models were trained that way.
std::vector<float> base_frequencies(double theta, size_t head_size) {
  std::vector<float> frequencies(head_size / 2);
  for (size_t j = 0; j < frequencies.size(); ++j) {
    const float exponent = static_cast<float>(2 * j) / static_cast<float>(head_size);
    frequencies[j] = 1 / static_cast<float>(portable::exp(exponent * portable::log(theta)));
  }
  return frequencies;
}

// Moves a frequency toward frequency / factor: not at all for share <= 0, fully for share >= 1.
void slow_down(float& frequency, double factor, double share) {
  share = std::clamp(share, 0.0, 1.0);
  frequency = static_cast<float>((1 - share) * frequency + share * frequency / factor);
}

void apply_llama3(const JsonFields& scaling, double trained_length, graph::Rotary& rotary) {
  const double factor = positive(scaling, "factor");
  const double low = positive(scaling, "low_freq_factor");
  const double high = positive(scaling, "high_freq_factor");
  if (high < low) scaling.reject("high_freq_factor", "is below low_freq_factor");
  for (float& frequency : rotary.frequencies) {
    const double turns = trained_length * frequency / kTurn;
    slow_down(frequency, factor, turns >= high ? 0 : (high - turns) / (high - low));
  }
}

void apply_yarn(const JsonFields& scaling, double trained_length, double factor, double theta,
                PositionEncoding& encoding) {
  graph::Rotary& rotary = encoding.rotary;
  const auto size = static_cast<double>(2 * rotary.frequencies.size());
  const auto pair_that_turns = [&](double times) {
    return size * portable::log(trained_length / (times * kTurn)) / (2 * portable::log(theta));
  };
  double low = pair_that_turns(positive(scaling, "beta_fast", 32));
  double high = pair_that_turns(positive(scaling, "beta_slow", 1));
  if (scaling.get("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, size - 1);
  if (low == high) high += 0.001;
  for (size_t j = 0; j < rotary.frequencies.size(); ++j) {
    slow_down(rotary.frequencies[j], factor, (static_cast<double>(j) - low) / (high - low));
  }

  const auto gain = [&](double weight) {
    return factor <= 1 ? 1 : 1 + 0.1 * weight * portable::log(factor);
  };
  const double above = scaling.get("mscale", 0.0);
  const double below = scaling.get("mscale_all_dim", 0.0);
  const double suggested = above != 0 && below != 0 ? gain(above) / gain(below) : gain(1);
  rotary.amplitude = static_cast<float>(positive(scaling, "attention_factor", suggested));
  encoding.latent_gain = gain(below) * gain(below);
}

// Unlike with a partial rotary, the pairs are those of the whole head, and the slow ones stay
// still.
void apply_proportional(const JsonFields& scaling, std::vector<float>& frequencies) {
  const double share = positive(scaling, "partial_rotary_factor", 1);
  if (share > 1) scaling.reject("partial_rotary_factor", "must be at most 1");
  const auto turned = static_cast<size_t>(share * static_cast<double>(frequencies.size()));
  for (size_t j = 0; j < frequencies.size(); ++j) {
    slow_down(frequencies[j], positive(scaling, "factor", 1), 1);
    if (j >= turned) frequencies[j] = 0;
  }
}

graph::PositionEmbedding query_gains(double beta, size_t trained_length) {
  constexpr size_t kMaxRows = size_t{1} << 16U;
  Matrix gains(std::min(ceil_div(kMaxDimension, trained_length), kMaxRows), 1);
  for (double count = 1; float& gain : gains.values())
    gain = static_cast<float>(1 + beta * portable::log(count++));
  return {checkpoint::weight_of("query gains", std::move(gains)), trained_length};
}

std::vector<float> slowed_by(const JsonFields& scaling, const char* key,
                             std::vector<float> frequencies) {
  const auto factors = scaling.list<double>(key);
  if (factors.size() != frequencies.size() || std::ranges::min(factors) < 1e-3)
    scaling.reject(key, fmt::format("must be {} positive numbers", frequencies.size()));
  for (size_t j = 0; j < factors.size(); ++j) slow_down(frequencies[j], factors[j], 1);
  return frequencies;
}

void apply_longrope(const JsonFields& scaling, double trained_length, PositionEncoding& encoding) {
  std::vector<float>& frequencies = encoding.rotary.frequencies;
  const std::vector<float> base = frequencies;
  frequencies = slowed_by(scaling, "short_factor", base);
  encoding.long_context = {slowed_by(scaling, "long_factor", base), encoding.max_positions};

  const auto declared_length = static_cast<double>(encoding.max_positions);
  const double factor =
      std::max(positive(scaling, "factor", declared_length / trained_length), 1.0);
  const double gain =
      std::sqrt(1 + portable::log(factor) / portable::log(std::max(trained_length, 2.0)));
  encoding.rotary.amplitude = static_cast<float>(positive(scaling, "attention_factor", gain));
  encoding.max_positions = static_cast<size_t>(std::min(trained_length, declared_length));
}

std::string type_of(const JsonFields& scaling) {
  return scaling.get("rope_type", scaling.get<std::string>("type", "default"));
}

bool is_longrope(const JsonFields& scaling) {
  const std::string type = type_of(scaling);
  return type == "longrope" || type == "su";  // Phi-3's first name for it.
}

// The objects that may hold a setting, the one that wins first.
std::vector<JsonFields> sections_of(const JsonFields& config, const RotaryStyle& style) {
  std::vector<JsonFields> sections;
  for (const char* name : {"rope_scaling", "rope_parameters"}) {
    const std::optional<JsonFields> section = config.get<JsonFields>(name);
    if (!section || section->keys().empty()) continue;
    for (const std::string& key : section->keys()) {
      if (!style.sections.empty() && (key == "mrope_section" || key == "mrope_interleaved"))
        continue;
      if (is_longrope(*section) && (key == "short_factor" || key == "long_factor")) continue;
      if (style.has_query_gains && key == "llama_4_scaling_beta") continue;
      if (section->has(key) && std::ranges::count(kKnownKeys, key) == 0) {
        section->reject(key, "is not supported");
      }
    }
    sections.push_back(*section);
  }
  sections.push_back(config);
  return sections;
}

// The first of the sections that has the key, else the last.
const JsonFields& holder_of(const std::vector<JsonFields>& sections, const char* key) {
  return *std::find_if(sections.begin(), sections.end() - 1,
                       [&](const JsonFields& section) { return section.has(key); });
}

size_t turned_size(const std::vector<JsonFields>& sections, size_t head_size,
                   const RotaryStyle& style) {
  const char* key = "partial_rotary_factor";
  if (sections.size() > 1 && type_of(sections.front()) == "proportional") return head_size;
  if (!style.share) {
    for (const JsonFields& section : sections) {
      if (section.get(key, 1.0) != 1.0) section.reject(key, "is supported only as 1");
    }
    return head_size;
  }
  const JsonFields& holder = holder_of(sections, key);
  const double share = positive(holder, key, style.share);
  const auto size = static_cast<size_t>(static_cast<double>(head_size) * std::min(share, 1.0));
  if (share > 1 || size == 0 || size % 2 != 0) {
    holder.reject(key, fmt::format("is {}, which is no whole number of pairs in a head of {}",
                                   share, head_size));
  }
  return size;
}

// The three coordinates take the frequencies in turn, and time takes those that are left.
std::vector<uint8_t> read_axes(const std::vector<JsonFields>& sections, size_t frequencies,
                               const RotaryStyle& style) {
  if (style.sections.empty()) return {};
  const JsonFields& holder = holder_of(sections, "mrope_section");
  if (!holder.get("mrope_interleaved", true)) holder.reject("mrope_interleaved", "must be true");
  const std::vector<size_t> counts =
      holder.has("mrope_section") ? holder.list<size_t>("mrope_section") : style.sections;
  if (counts.size() != 3) holder.reject("mrope_section", "must be three numbers");
  std::vector<uint8_t> axes(frequencies);
  for (size_t j = 0; j < frequencies; ++j) {
    if (j / 3 < counts[j % 3]) axes[j] = static_cast<uint8_t>(j % 3);
  }
  return axes;
}

}  // namespace

PositionEncoding read_rotary(const JsonFields& config, size_t head_size, const RotaryStyle& style) {
  if (head_size % 2 != 0) {
    config.reject("head_dim", fmt::format("is {}; rotary positions need an even size", head_size));
  }
  if (config.get("rope_interleaved", false)) config.reject("rope_interleaved", "is not supported");

  const std::vector<JsonFields> sections = sections_of(config, style);
  const double theta = positive(holder_of(sections, "rope_theta"), "rope_theta", style.theta);
  const size_t size = turned_size(sections, head_size, style);
  // Not in the initializer: if a later member throws, GCC 12 frees a nested aggregate twice.
  PositionEncoding encoding{.max_positions = dimension(config, "max_position_embeddings")};
  encoding.rotary.frequencies = base_frequencies(theta, size);
  encoding.rotary.axes = read_axes(sections, size / 2, style);
  if (sections.size() == 1) return encoding;

  const JsonFields& scaling = sections.front();
  const char* type_key = scaling.has("rope_type") ? "rope_type" : "type";
  if (!scaling.has(type_key) && scaling.has("factor")) {
    scaling.reject("factor", "needs a rope_type to say how it scales");
  }
  const auto type = scaling.get<std::string>(type_key, "default");
  const char* trained_key = "original_max_position_embeddings";
  const auto declared_length = static_cast<double>(encoding.max_positions);
  const auto trained_length = static_cast<double>(
      dimension(config.has(trained_key) ? config : scaling, trained_key, encoding.max_positions));
  if (const double beta = scaling.get("llama_4_scaling_beta", 0.0); beta != 0)
    encoding.query_gains = query_gains(beta, dimension(scaling, trained_key));
  double stretched_length = 0;
  if (is_longrope(scaling)) {
    apply_longrope(scaling, trained_length, encoding);
    return encoding;
  }
  if (type == "llama3") {
    apply_llama3(scaling, trained_length, encoding.rotary);
  } else if (type == "yarn") {
    if (theta <= 1) scaling.reject(type_key, "is 'yarn', which needs a rope_theta above 1");
    const double factor = positive(scaling, "factor", declared_length / trained_length);
    apply_yarn(scaling, trained_length, factor, theta, encoding);
    stretched_length = trained_length * factor;
  } else if (type == "linear") {
    const double factor = positive(scaling, "factor");
    for (float& frequency : encoding.rotary.frequencies) slow_down(frequency, factor, 1);
    stretched_length = declared_length * factor;
  } else if (type == "proportional") {
    apply_proportional(scaling, encoding.rotary.frequencies);
  } else if (type != "default") {
    scaling.reject(type_key,
                   fmt::format("is '{}'; the supported types are default, linear, llama3, "
                               "longrope, proportional and yarn",
                               type));
  }
  if (!style.stretches) return encoding;
  encoding.max_positions = static_cast<size_t>(
      std::clamp(stretched_length, declared_length, static_cast<double>(kMaxDimension)));
  return encoding;
}

void require_rotary(const JsonFields& config) {
  if (!config.has("rope_parameters") && !config.has("rope_scaling"))
    config.reject("rope_parameters", "is missing");
}

JsonFields for_layer_type(const JsonFields& config, bool slides, const char* theta_key,
                          double theta) {
  JsonFields own = config.with("rope_theta", positive(config, theta_key, theta));
  const auto by_type = config.get<JsonFields>("rope_parameters");
  if (!by_type) return own;
  by_type->allow_only({"full_attention", "sliding_attention"});
  const auto section = by_type->get<JsonFields>(slides ? "sliding_attention" : "full_attention");
  return own.with("rope_parameters", section ? section->json() : Json());
}

graph::Rotary read_axial_rotary(const JsonFields& config, size_t head_size, double theta) {
  const JsonFields own = config.get("rope_parameters", config);
  const auto type = own.get<std::string>("rope_type", "axial");
  if (type != "axial" && type != "default") own.reject("rope_type", "must be axial");
  graph::Rotary rotary;
  for (uint8_t axis = 1; axis <= 2; ++axis) {
    for (const float each : base_frequencies(positive(own, "rope_theta", theta), head_size / 2)) {
      rotary.frequencies.push_back(each);
      rotary.axes.push_back(axis);
    }
  }
  return rotary;
}

}  // namespace isoline::models
