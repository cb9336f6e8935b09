#include "verify/html_report.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/strings.h"

namespace isoline::verify {
namespace {

constexpr std::string_view kStyle = R"(
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 56rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
svg { width: 100%; font-size: 13px; fill: currentColor }
svg line { stroke: #8884 }
svg polyline { fill: none; stroke-width: 1.5 }
td { padding-right: 1rem; font-size: 14px }
td + td { white-space: nowrap })";

constexpr std::array kColours{"#1f77b4", "#e07b00", "#2a9d55", "#c2408f"};

// A line through values at 0, 1, 2 and so on, with a dashed one at its limit.
struct Series {
  std::string label;
  std::vector<double> values;
  std::optional<double> limit;
};

// The vertical axis is logarithmic, and spans whole powers of ten.
class Chart {
 public:
  explicit Chart(std::vector<Series> series) : series_(std::move(series)) {
    for (const Series& each : series_) {
      last_x_ = std::max(last_x_ + 1, each.values.size()) - 1;
      for (const double value : each.values) include(value);
      if (each.limit) include(*each.limit);
    }
    low_ = std::min(low_, high_ - 1);
  }

  std::string draw(std::string_view x_label) const {
    std::string svg = fmt::format(
        R"(<svg viewBox="0 0 860 340" role="img" aria-label="Error against {}">)", x_label);
    for (int power = low_; power <= high_; ++power) {
      svg += fmt::format(
          R"(<line x1="{0}" x2="{1}" y1="{2:.1f}" y2="{2:.1f}"/><text x="{3}" y="{2:.1f}" dy="4" text-anchor="end">1e{4}</text>)",
          kLeft, kRight, y(std::pow(10.0, power)), kLeft - 8, power);
    }
    for (size_t tick = 0; tick <= last_x_; tick += last_x_ / 10 + 1) {
      svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", x(tick),
                         kBottom + 20, tick);
    }
    svg += fmt::format(R"(<text x="{}" y="{}" text-anchor="middle">{}</text>)",
                       (kLeft + kRight) / 2, kBottom + 42, x_label);
    for (size_t i = 0; i < series_.size(); ++i) svg += draw(series_[i], i);
    return svg + "</svg>\n";
  }

 private:
  static constexpr double kLeft = 56;
  static constexpr double kRight = 730;
  static constexpr double kTop = 12;
  static constexpr double kBottom = 290;

  static double power_of(double value) { return std::log10(std::clamp(value, 1e-9, 1e3)); }

  void include(double value) {
    low_ = std::min(low_, static_cast<int>(std::floor(power_of(value))));
    high_ = std::max(high_, static_cast<int>(std::ceil(power_of(value))));
  }

  double x(size_t index) const {
    return kLeft + (kRight - kLeft) * static_cast<double>(index) / static_cast<double>(last_x_);
  }
  double y(double value) const {
    return kBottom - (kBottom - kTop) * (power_of(value) - low_) / (high_ - low_);
  }

  std::string draw(const Series& series, size_t index) const {
    const char* colour = kColours[index % kColours.size()];
    std::string points;
    for (size_t i = 0; i < std::max<size_t>(series.values.size(), 2); ++i) {
      points += fmt::format("{:.1f},{:.1f} ", x(i),
                            y(series.values[std::min(i, series.values.size() - 1)]));
    }
    std::string svg = fmt::format(
        R"(<polyline stroke="{0}" points="{1}"/><text x="{2}" y="{3}" fill="{0}">{4}</text>)",
        colour, points, kRight + 12, kTop + 8 + 20 * static_cast<double>(index), series.label);
    if (series.limit) {
      svg += fmt::format(
          R"(<polyline stroke="{0}" stroke-dasharray="5" points="{1},{3:.1f} {2},{3:.1f}"/>)",
          colour, kLeft, kRight, y(*series.limit));
    }
    return svg;
  }

  std::vector<Series> series_;
  size_t last_x_ = 1;
  int low_ = 3;
  int high_ = -8;
};

std::vector<Series> errors_by_position(const LogitMatch& match) {
  std::vector<Series> series;
  for (const Tolerance& tolerance : match.tolerances.by_top_k) {
    std::vector<double> worst(match.comparisons[0].size());
    for (const std::vector<LogitComparison>& row : match.comparisons) {
      for (size_t step = 0; step < row.size(); ++step) {
        worst[step] = std::max(worst[step], row[step].errors[series.size()]);
      }
    }
    series.push_back({tolerance.top_k ? "top " + tolerance.label() : "all logits", std::move(worst),
                      tolerance.relative});
  }
  return series;
}

std::vector<Series> errors_by_layer(const Drift& drift) {
  Series worst{"worst op"};
  Series output{"layer's output"};
  for (const Drift::Op& op : drift.ops) {
    if (!op.layer) continue;
    worst.values.resize(*op.layer + 1);
    output.values.resize(*op.layer + 1);
    worst.values.back() = std::max(worst.values.back(), op.error);
    output.values.back() = op.error;
  }
  return {worst, output};
}

}  // namespace

std::string html_report(std::string_view title, const LogitMatch& match, const Drift& drift,
                        std::string_view explanation) {
  std::string rows;
  for (const Drift::Op& op : drift.ops) {
    rows += fmt::format("<tr><td>{}<td>{:.2e}\n", escape_html(op.description), op.error);
  }
  return fmt::format(R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Logit matching: {0}</title><style>{1}</style>
<h1>Logit matching {2}</h1><p>{0}</p><p>{3}</p>
<h2>Error against position</h2>
<p>The largest difference from the expected logits, over the largest of them. Tolerances are dashed.</p>
{4}<h2>Error against layer</h2>
<p>The distance from the reference backend's activations, over their length, at the worst token.</p>
{5}<details><summary>Every op</summary><table>
{6}</table></details></html>
)",
                     escape_html(title), kStyle, match.first_failure() ? "fails" : "passes",
                     escape_html(explanation),
                     Chart(errors_by_position(match)).draw("generated token"),
                     Chart(errors_by_layer(drift)).draw("layer"), rows);
}

}  // namespace isoline::verify
