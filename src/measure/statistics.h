#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

namespace isoline::measure {

// Repeated measurements of one thing. The statistics need at least one.
class Samples {
 public:
  void add(double value) { values_.insert(std::ranges::upper_bound(values_, value), value); }

  size_t size() const { return values_.size(); }
  double sum() const { return std::accumulate(values_.begin(), values_.end(), 0.0); }
  double mean() const { return sum() / static_cast<double>(size()); }
  double min() const { return values_.front(); }
  double max() const { return values_.back(); }
  double median() const { return percentile(50); }

  // Interpolates linearly, as NumPy does.
  double percentile(double percent) const {
    const double rank = percent / 100 * static_cast<double>(size() - 1);
    const auto below = static_cast<size_t>(rank);
    const double above = values_[std::min(below + 1, size() - 1)];
    return values_[below] + (above - values_[below]) * (rank - static_cast<double>(below));
  }

 private:
  std::vector<double> values_;  // Sorted.
};

}  // namespace isoline::measure
