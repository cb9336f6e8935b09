#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "base/cancellation.h"
#include "base/portable_math.h"
#include "media/image.h"

namespace isoline::media {
namespace {

constexpr int kFractionBits = 22;
constexpr int32_t kHalf = 1 << (kFractionBits - 1);

// The pixels of a row or a column that make one new pixel.
struct Taps {
  size_t first;
  std::vector<int32_t> weights;  // In fixed point.
};

double sinc(double x) {
  return x == 0 ? 1 : portable::sincos(std::numbers::pi * x).sin / (std::numbers::pi * x);
}

double radius_of(Filter filter) {
  return filter == Filter::kBilinear ? 1 : (filter == Filter::kBicubic ? 2 : 3);
}

double weight_at(double distance, Filter filter) {
  const double x = std::abs(distance);
  if (filter == Filter::kBilinear) return std::max(1 - x, 0.0);
  if (filter == Filter::kLanczos) return x < 3 ? sinc(x) * sinc(x / 3) : 0;
  // Keys' kernel with a = -1/2.
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
}

// When shrinking, the kernel is stretched so that every old pixel counts.
std::vector<Taps> taps_for(size_t from, size_t to, Filter filter) {
  const double ratio = static_cast<double>(from) / static_cast<double>(to);
  const double stretch = std::max(ratio, 1.0);
  const double reach = radius_of(filter) * stretch;
  std::vector<Taps> all(to);
  std::vector<double> weights;
  for (size_t i = 0; i < to; ++i) {
    const double centre = (static_cast<double>(i) + 0.5) * ratio;
    const auto bound = [&](double x) {
      return static_cast<size_t>(std::clamp(std::floor(x + 0.5), 0.0, static_cast<double>(from)));
    };
    all[i].first = bound(centre - reach);
    weights.clear();
    for (size_t x = all[i].first; x < bound(centre + reach); ++x) {
      weights.push_back(weight_at((static_cast<double>(x) - centre + 0.5) * (1 / stretch), filter));
    }
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (const double weight : weights) {
      all[i].weights.push_back(static_cast<int32_t>(std::lround(weight / total * 2 * kHalf)));
    }
  }
  return all;
}

uint8_t level_of(int32_t sum) {
  return static_cast<uint8_t>(std::clamp((sum + kHalf) >> kFractionBits, 0, 255));
}

Image with_width(const Image& image, size_t width, Filter filter) {
  const std::vector<Taps> columns = taps_for(image.size.width, width, filter);
  Image result({width, image.size.height});
  uint8_t* out = result.pixels.data();
  for (size_t y = 0; y < image.size.height; ++y) {
    throw_if_cancelled();
    for (const Taps& taps : columns) {
      std::array<int32_t, 3> sums{};
      const uint8_t* pixel = image.at(taps.first, y);
      for (const int32_t weight : taps.weights) {
        for (int32_t& sum : sums) sum += weight * *pixel++;
      }
      out = std::ranges::transform(sums, out, level_of).out;
    }
  }
  return result;
}

Image with_height(const Image& image, size_t height, Filter filter) {
  Image result({image.size.width, height});
  uint8_t* out = result.pixels.data();
  std::vector<int32_t> sums(3 * image.size.width);
  for (const Taps& taps : taps_for(image.size.height, height, filter)) {
    throw_if_cancelled();
    std::ranges::fill(sums, 0);
    const uint8_t* row = image.at(0, taps.first);
    for (const int32_t weight : taps.weights) {
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += weight * row[i];
      row += sums.size();
    }
    out = std::ranges::transform(sums, out, level_of).out;
  }
  return result;
}

}  // namespace

Image resize(Image image, Size size, Filter filter) {
  if (size.width != image.size.width) image = with_width(image, size.width, filter);
  if (size.height != image.size.height) image = with_height(image, size.height, filter);
  return image;
}

Image crop(const Image& image, size_t left, size_t top, Size size) {
  Image part(size);
  for (size_t y = 0; y < size.height; ++y)
    std::copy_n(image.at(left, top + y), 3 * size.width, part.at(0, y));
  return part;
}

}  // namespace isoline::media
