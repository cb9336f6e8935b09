#pragma once

#include <string>
#include <vector>

#include "backends/interface/backend.h"
#include "backends/pjrt/bucket_settings.h"

namespace isoline::backends::pjrt {

// The static sizes of one pass through the model.
struct Shape {
  size_t sequences;
  size_t tokens;   // Of each.
  size_t context;  // Whole blocks' worth of keys, for each.
  size_t outputs;

  size_t rows() const { return sequences * tokens; }
  size_t rows(graph::Axis axis) const { return axis == graph::Axis::kTokens ? rows() : outputs; }
  auto operator<=>(const Shape&) const = default;
};

// All the shapes that there are programs for.
class Buckets {
 public:
  // Fails if a list reaches past `max_length`.
  static Buckets for_text(const BucketSettings& settings, const Capacity& capacity,
                          size_t max_sequences, size_t max_length);
  static Buckets for_encoder(const BucketSettings& settings, const Capacity& capacity);

  // Of each kind, the smaller come first.
  const std::vector<Shape>& shapes() const { return shapes_; }
  // The smallest that is at least this large. Only one of single tokens holds several sequences.
  const Shape* fit(const Shape& least) const;
  size_t most_tokens() const;
  size_t most_outputs() const;

 private:
  std::vector<Shape> shapes_;
};

// Such as "decode of 4 sequences in a context of 256".
std::string describe(const Shape& shape);

}  // namespace isoline::backends::pjrt
