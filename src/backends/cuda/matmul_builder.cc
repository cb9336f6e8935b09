#include "backends/cuda/matmul_builder.h"

#include <algorithm>
#include <ranges>

namespace isoline::backends::cuda {

size_t MatmulBuilder::terms_of(const PackedMatrix& matrix) const {
  if (!takes_integers(matrix.layout.kind)) return 1;
  return residual_terms(*matrix.format, program_.precision().rounding.terms, input_.is_lm_head);
}

bool MatmulBuilder::stack(const Projection& a, const Projection& b) const {
  return std::ranges::equal(a.matrices, b.matrices, [&](const auto* one, const auto* other) {
    return one->stacks_with(*other) && terms_of(*one) == 1;
  });
}

Rows MatmulBuilder::floats_for(const Projection& projection) {
  return program_.scratch_rows(input_.most_picks, projection.channels, {});
}

void MatmulBuilder::add_siblings(const std::vector<Projection>& projections) {
  std::vector<std::vector<Projection>> stacks;
  for (const Projection& next : projections) {
    if (stacks.empty() || stacks.back().size() == kMaxGemmMatrices ||
        !stack(stacks.back()[0], next)) {
      stacks.emplace_back();
    }
    stacks.back().push_back(next);
  }
  for (const std::vector<Projection>& each : stacks) {
    const size_t before = out_.size();
    add(each, {});
    // Such as a float gate's matmul, whose input needs no preparing.
    out_.back().is_sibling = &each != stacks.data() && out_.size() == before + 1;
  }
}

void MatmulBuilder::add_gated(Projection gate, Projection up, ActivationFn fn) {
  if (stack(gate, up)) return add({gate, up}, {.is_gated = true, .fn = fn});
  up.out = std::exchange(gate.out, floats_for(gate));
  add({gate}, {.fn = fn});
  add({up}, {.multiplier = gate.out});
}

void MatmulBuilder::add(const std::vector<Projection>& projections, const GemmArgs& epilogue) {
  const Matrices& formats = projections[0].matrices;
  const auto has_terms = [&](const PackedMatrix* matrix) { return terms_of(*matrix) > 1; };
  if (std::ranges::any_of(formats, has_terms)) partial_ = floats_for(projections[0]);
  for (const size_t expert : one_of_each_format(formats)) {
    GemmArgs args = epilogue;
    for (size_t i = 0; i < projections.size(); ++i) {
      args.matrices[i] = make_bank(projections[i].matrices, formats, expert, program_.constants(),
                                   projections[i].bias, projections[i].channels);
      args.outs[i] = projections[i].out;
    }
    add_terms(prepare(formats, expert, args.matrices[0]), args, projections.size());
  }
}

// Each residual term of the activations is a launch. All but the last only add up partial sums.
void MatmulBuilder::add_terms(const Prepared& prepared, const GemmArgs& last, size_t matrices) {
  const PackedMatrix& matrix = *prepared.matrix;
  families_.insert(family_of(matrix.layout, input_.x.type));
  const GemmArgs earlier{.matrices{last.matrices[0]}, .outs{partial_}, .leaves_raw = true};
  for (size_t term = 0, terms = terms_of(matrix); term < terms; ++term) {
    GemmArgs args = term + 1 == terms ? last : earlier;
    args.layout = matrix.layout;
    args.x = prepared.x;
    if (args.x.data != nullptr) args.x.data += term * prepared.term_stride;
    args.x_bytes = prepared.bytes;
    args.picks_per_x = prepared.picks_per_x;
    if (term > 0) args.partial = partial_;
    out_.emplace_back([args, matrices, input = input_](const Stream& stream, const Bucket& bucket) {
      launch_gemm(stream, bucket, input, args, matrices);
    });
  }
}

MatmulBuilder::Prepared MatmulBuilder::prepare(const Matrices& all, size_t expert,
                                               const MatrixBank& bank) {
  const PackedMatrix& matrix = *all[expert];
  for (const Prepared& known : prepared_) {
    if (input_.experts == 1 && known.matrix->stacks_with(matrix)) return known;
  }
  if (!takes_integers(matrix.layout.kind)) {
    return prepared_.emplace_back(put_in_place_order(matrix));
  }
  const auto is_alike = [&](const PackedMatrix* other) { return other->stacks_with(matrix); };
  return prepared_.emplace_back(quantize(matrix, bank, std::ranges::all_of(all, is_alike)));
}

// Only FP8 groups that are not whole blocks need their columns moved.
MatmulBuilder::Prepared MatmulBuilder::put_in_place_order(const PackedMatrix& matrix) {
  const Rows& x = input_.x;
  const uint32_t per_input = input_.picks.per_input;
  const auto stays = [&](size_t place) { return matrix.blocks->column_at(place) == place; };
  if (!matrix.blocks || std::ranges::all_of(std::views::iota(size_t{0}, input_.width), stays)) {
    return {&matrix, x, u32(input_.width * size_of(x.type)), per_input};
  }
  const Rows moved = program_.scratch_rows(input_.most_picks / per_input, matrix.places, x);
  const auto part = [&](Rows rows, size_t slot) {
    rows = shifted(rows, slot);
    rows.stride *= input_.picks.top_k / per_input;
    return rows;
  };
  for (size_t slot = 0; slot < input_.picks.top_k / per_input; ++slot) {
    out_.push_back(elementwise_launcher(input_.axis, {.width = matrix.places,
                                                      .a = part(x, slot),
                                                      .out = part(moved, slot),
                                                      .columns = matrix.strips.columns}));
  }
  return {&matrix, moved, u32(matrix.places * size_of(x.type)), per_input};
}

// Unless the experts are alike in their blocks and factors, each pick has its own copy of its
// input.
MatmulBuilder::Prepared MatmulBuilder::quantize(const PackedMatrix& matrix, const MatrixBank& bank,
                                                bool are_alike) {
  const uint32_t sharers = are_alike ? input_.picks.per_input : 1;
  const Picks picks = are_alike ? Picks{.top_k = input_.picks.top_k / sharers} : input_.picks;
  const MatrixLayout& layout = matrix.layout;
  const uint32_t places = layout.records * record_places(layout.kind);
  const uint32_t stride = u32(round_up(places + places / block_places(layout.kind) * 8, 128));
  const size_t term_stride = input_.most_picks / sharers * stride;
  const QuantizeArgs args{.picks = picks,
                          .x = input_.x,
                          .layout = layout,
                          .places = matrix.places,
                          .padded_places = places,
                          .bank = are_alike ? MatrixBank{bank.first} : bank,
                          .terms = u32(terms_of(matrix)),
                          .term_stride = term_stride,
                          .out = {program_.scratch(terms_of(matrix) * term_stride), stride}};
  const size_t threads = std::min(ceil_div(places, kWarpColumns) * 32, size_t{kQuantizeThreads});
  const LaunchShape shape{picks.top_k, ceil_div(places, threads / 32 * kWarpColumns), threads};
  out_.push_back(row_launcher("quantize", input_.axis, shape, args));
  if (are_alike && picks.top_k == 1 && bank.first.columns == nullptr && matrix.places % 4 == 0) {
    out_.back().fusable = Fusable{args, input_.axis};
  }
  return {&matrix, args.out, places, sharers, term_stride};
}

}  // namespace isoline::backends::cuda
