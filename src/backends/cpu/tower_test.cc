#include <gmock/gmock.h>

#include <cmath>
#include <numbers>

#include "support/agreement.h"
#include "support/tiny_tower.h"
#include "verify/op_check.h"

namespace isoline::backends::cpu {
namespace {

using namespace isoline::test;

// With 308 patches, attention merges two segments.
constexpr size_t kRows = 7;
constexpr size_t kColumns = 11;

std::unique_ptr<Backend> tower_backend(const graph::Graph& tower, DType dtype, ThreadPool& pool,
                                       const Kernels& kernels = select_kernels()) {
  return make_backend(tower, {dtype, PatchStep::capacity_for(tower, kRows * kColumns), kernels},
                      pool);
}

// `spoiled` names the node whose last output is read with 0.01 added.
std::optional<std::string> fault_in(const graph::Graph& tower, DType dtype,
                                    std::string_view spoiled) {
  ThreadPool pool(1);
  const auto backend = tower_backend(tower, dtype, pool);
  verify::OpCheck check(backend->rounding(), verify::Depth::kFull, pool);
  PatchStep encoder_input(tower, 2, 3);
  encoder_input.fill_at_random();
  std::optional<std::string> fault;
  backend->run(encoder_input.step(), [&](Trace trace) {
    trace.read = [&, read = trace.read](graph::ValueId id) {
      Matrix values = read(id);
      const graph::Node* node = trace.group.producer(id);
      if (node != nullptr && node->name == spoiled) values.values().back() += 0.01F;
      return values;
    };
    if (!fault) fault = check.check(trace, encoder_input.step());
  });
  return fault;
}

TEST(Tower, AgreesWithTheReferenceInEveryType) {
  ThreadPool pool(2);
  const graph::Graph tower = tiny_tower();
  const Matrix expected =
      features_of(*reference::make_backend(tower, pool), tower, kRows, kColumns);
  for (const DType dtype : kDTypes) {
    const Matrix actual = features_of(*tower_backend(tower, dtype, pool), tower, kRows, kColumns);
    EXPECT_LE(relative_error(actual, expected), tolerance_of(dtype)) << name_of(dtype);
    EXPECT_EQ(fault_in(tower, dtype, ""), std::nullopt);
  }
}

TEST(Tower, TheSelfCheckNamesAWrongOp) {
  for (const char* name :
       {"pixels", "0.norm", "1.attend", "0.join", "0.gelu", "1.gelu", "outputs"}) {
    EXPECT_THAT(fault_in(tiny_tower(), DType::kF32, name),
                ::testing::Optional(::testing::StartsWith(name)));
  }
}

TEST(Tower, FeaturesDependOnTheImageAlone) {
  const graph::Graph tower = tiny_tower(4);
  ThreadPool alone(1);
  const Matrix expected =
      features_of(*tower_backend(tower, DType::kBf16, alone), tower, kRows, kColumns);
  for (size_t threads = 3; const Kernels* kernels : supported_kernels()) {
    ThreadPool pool(threads += 2);
    const auto backend = tower_backend(tower, DType::kBf16, pool, *kernels);
    features_of(*backend, tower, 3, 2);
    EXPECT_EQ(bits_of(features_of(*backend, tower, kRows, kColumns).values()),
              bits_of(expected.values()))
        << kernels->name;
  }
}

TEST(Tower, AllItsLayersShareOneCache) { EXPECT_EQ(tiny_tower().caches.size(), 1); }

TEST(Gelu, IsWithinAFewRoundingsOfTheFormula) {
  std::array<float, kPanelWidth> x{};
  std::array<float, kPanelWidth> y{};
  for (size_t i = 0; i < x.size(); ++i)
    x[i] = (static_cast<float>(i) - 32) * std::abs(static_cast<float>(i) - 32) / 71;
  for (const ActivationFn activation_fn : {ActivationFn::kGelu, ActivationFn::kGeluByTanh}) {
    select_kernels().finish(
        {.rows = 1, .sums = x.data(), .out = as_floats(y.data()), .activation_fn = activation_fn});
    for (size_t i = 0; i < x.size(); ++i) {
      const double z = x[i];
      const double sign =
          activation_fn == ActivationFn::kGelu
              ? std::erf(z / std::numbers::sqrt2)
              : std::tanh(std::sqrt(2 / std::numbers::pi) * (z + 0.044715 * z * z * z));
      EXPECT_NEAR(y[i], z * (1 + sign) / 2, 5e-7 * std::abs(z)) << z;
    }
  }
}

}  // namespace
}  // namespace isoline::backends::cpu
