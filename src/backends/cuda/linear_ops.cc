#include <algorithm>
#include <ranges>

#include "backends/cuda/program.h"

namespace isoline::backends::cuda {
namespace {

std::string name_of(GemmFamily family) {
#define ISOLINE_MATCH(name, tiles, kind, math, has_zeros) \
  if (family == GemmFamily{WeightKind::kind, Math::math, has_zeros}) return #name;
  ISOLINE_GEMM_FAMILIES(ISOLINE_MATCH)
#undef ISOLINE_MATCH
  fail("the CUDA backend has no matmul for this format");
}

// An input that other ops read too stays in floats, whatever the numerics.
Math math_for(WeightKind kind, DType input) {
  if (takes_integers(kind)) return Math::kMmaBytes;
  if (input == DType::kF32) return Math::kFma;
  return input == DType::kBf16 ? Math::kMmaBf16 : Math::kMmaF16;
}

size_t blocks_along_channels(const GemmArgs& args, size_t matrix, const GemmTile& tile,
                             size_t most_channels) {
  const size_t per_block = tile.channels / kStripChannels / (args.is_gated ? 2 : 1);
  const size_t strips = args.matrices[matrix].strip_count;
  return ceil_div(std::min(strips, most_channels / kStripChannels), per_block);
}

Launcher gemm_launcher(GemmFamily family, graph::Axis axis, const GemmArgs& given,
                       size_t matrices) {
  size_t channels = 0;
  for (size_t i = 0; i < matrices; ++i)
    channels += size_t{kStripChannels} * given.matrices[i].strip_count;
  const size_t outputs = given.is_gated ? 1 : matrices;
  return [=, args = given, name = name_of(family)](const Stream& stream,
                                                   const Bucket& bucket) mutable {
    const size_t rows = bucket.rows(axis);
    const uint32_t variant = bucket.variant
                                 ? std::min(*bucket.variant, tile_count(family) - 1)
                                 : choose_tile(stream.gpu().shape(), family, rows, channels);
    const GemmTile tile = tile_of(family, variant);
    size_t blocks = 0;
    for (size_t i = 0; i < kMaxGemmMatrices; ++i) {
      args.first_blocks[i] = i < outputs ? u32(blocks) : kNoIndex;
      if (i < outputs) blocks += blocks_along_channels(args, i, tile, bucket.most_channels);
    }
    args.rows = bucket.row_count(axis);
    stream.launch(
        fmt::format("gemm_{}_{}", name, variant),
        {ceil_div(rows, tile.tokens), blocks, tile.threads(), GemmMemory(family, tile).bytes},
        args);
  };
}

struct Projection {
  const PackedMatrix* matrix;
  StripMatrix strips;  // With the node's bias.
  Rows out;
};

// Turns one group of linears into as few launches as their formats allow.
class LinearLowering {
 public:
  LinearLowering(const graph::Group& group, Program& program, GroupLaunchers& out)
      : group_(group),
        program_(program),
        out_(out),
        input_(group.nodes[0]->inputs[0]),
        axis_(program.graph().values[input_].axis) {}

  void run() {
    using enum graph::Group::Pattern;
    if (group_.pattern == kLinears) return add_siblings();
    const graph::Node& last = *group_.nodes.back();
    const Projection first = projection_of(*group_.nodes[0], last.output);
    if (group_.pattern == kLinearUnary)
      return multiply({first}, {.fn = last.as<graph::Unary>()->fn});
    if (group_.pattern == kGatedLinears) {
      return add_gated(first, projection_of(*group_.nodes[1], last.output), *last.as<graph::Glu>());
    }
    const graph::ValueId residual = last.inputs[last.inputs[0] == group_.nodes[0]->output ? 1 : 0];
    multiply({first}, {.residual = program_.rows_of(residual)});
  }

 private:
  // The activations as one kind of matrix takes them.
  struct Prepared {
    const PackedMatrix* matrix;
    Rows x;
    uint32_t bytes;
    size_t term_stride = 0;
  };

  Projection projection_of(const graph::Node& node, graph::ValueId result) {
    const auto& op = std::get<graph::Linear>(node.op);
    const PackedMatrix& matrix = program_.matrix(op.weight);
    Projection projection{&matrix, matrix.strips, program_.rows_of(result)};
    if (op.bias) {
      projection.strips.bias =
          program_.constants().constant(op.weight.rows(), [&] { return op.bias->read_all(); });
    }
    return projection;
  }

  size_t terms_of(const PackedMatrix& matrix) const {
    if (!takes_integers(matrix.layout.kind)) return 1;
    return matrix.blocks->terms_for(program_.precision().rounding.terms);
  }

  bool stack(const Projection& a, const Projection& b) const {
    return a.matrix->stacks_with(*b.matrix) && terms_of(*a.matrix) == 1;
  }

  Rows floats_for(const Projection& projection) {
    return program_.scratch_rows(program_.most_rows(input_),
                                 size_t{kStripChannels} * projection.strips.strip_count, {});
  }

  void add_siblings() {
    std::vector<Projection> together;
    for (const graph::Node* node : group_.nodes) {
      const Projection next = projection_of(*node, node->output);
      if (!together.empty() && (together.size() == kMaxGemmMatrices || !stack(together[0], next))) {
        multiply(std::exchange(together, {}), {});
      }
      together.push_back(next);
    }
    multiply(together, {});
  }

  void add_gated(Projection gate, const Projection& up, graph::Glu glu) {
    if (stack(gate, up)) return multiply({gate, up}, {.is_gated = true, .fn = glu.fn});
    gate.out = floats_for(gate);
    multiply({gate}, {.fn = glu.fn});
    multiply({up}, {.multiplier = gate.out});
  }

  // Each residual term of the activations is a launch. All but the last only add up partial sums.
  void multiply(const std::vector<Projection>& projections, GemmArgs last) {
    const PackedMatrix& matrix = *projections[0].matrix;
    const WeightKind kind = matrix.layout.kind;
    const GemmFamily family{kind, math_for(kind, program_.rows_of(input_).type),
                            matrix.layout.has_zeros};
    out_.matmul_families.insert(name_of(family));
    const Prepared prepared = prepare(matrix);
    const size_t terms = terms_of(matrix);
    const Rows partial = terms > 1 ? floats_for(projections[0]) : Rows();
    for (size_t i = 0; i < projections.size(); ++i) {
      last.matrices[i] = projections[i].strips;
      last.outs[i] = projections[i].out;
    }
    const GemmArgs earlier{.matrices{{matrix.strips.strips, matrix.strips.strip_count}},
                           .outs{partial}};
    for (size_t term = 0; term < terms; ++term) {
      GemmArgs args = term + 1 == terms ? last : earlier;
      args.layout = matrix.layout;
      args.x = prepared.x;
      if (args.x.data != nullptr) args.x.data += term * prepared.term_stride;
      args.x_bytes = prepared.bytes;
      if (term > 0) args.partial = partial;
      out_.launchers.push_back(gemm_launcher(family, axis_, args, projections.size()));
    }
  }

  Prepared prepare(const PackedMatrix& matrix) {
    for (const Prepared& known : prepared_) {
      if (known.matrix->stacks_with(matrix)) return known;
    }
    const bool is_integer = takes_integers(matrix.layout.kind);
    return prepared_.emplace_back(is_integer ? quantize(matrix) : put_in_place_order(matrix));
  }

  // Only FP8 groups that are not whole blocks need their columns moved.
  Prepared put_in_place_order(const PackedMatrix& matrix) {
    const Rows& x = program_.rows_of(input_);
    const size_t width = program_.graph().values[input_].width;
    const auto stays = [&](size_t place) { return matrix.blocks->column_at(place) == place; };
    if (!matrix.blocks || std::ranges::all_of(std::views::iota(size_t{0}, width), stays)) {
      return {&matrix, x, u32(width * size_of(x.type))};
    }
    const Rows moved = program_.scratch_rows(program_.most_rows(input_), matrix.places, x);
    out_.launchers.push_back(elementwise_launcher(
        axis_, {.width = matrix.places, .a = x, .out = moved, .columns = matrix.columns}));
    return {&matrix, moved, u32(matrix.places * size_of(x.type))};
  }

  Prepared quantize(const PackedMatrix& matrix) {
    const MatrixLayout& layout = matrix.layout;
    const uint32_t places = layout.records * record_places(layout.kind);
    const uint32_t stride = u32(round_up(places + places / block_places(layout.kind) * 8, 128));
    const size_t term_stride = program_.most_rows(input_) * stride;
    QuantizeArgs args{.x = program_.rows_of(input_),
                      .layout = layout,
                      .places = matrix.places,
                      .columns = matrix.columns,
                      .column_factors = matrix.column_factors,
                      .terms = u32(terms_of(matrix)),
                      .term_stride = term_stride,
                      .out = {program_.scratch(terms_of(matrix) * term_stride), stride}};
    out_.launchers.emplace_back([args, places, axis = axis_](const Stream& stream,
                                                             const Bucket& bucket) mutable {
      args.rows = bucket.row_count(axis);
      stream.launch("quantize",
                    {bucket.rows(axis), ceil_div(places / 4, kQuantizeThreads), kQuantizeThreads},
                    args);
    });
    return {&matrix, args.out, places, term_stride};
  }

  const graph::Group& group_;
  Program& program_;
  GroupLaunchers& out_;
  graph::ValueId input_;
  graph::Axis axis_;
  std::vector<Prepared> prepared_;
};

}  // namespace

void lower_linears(const graph::Group& group, Program& program, GroupLaunchers& out) {
  LinearLowering(group, program, out).run();
}

}  // namespace isoline::backends::cuda
