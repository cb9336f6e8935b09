// The product has no switch for faults. These go in through the seams that it has anyway: the table
// of kernels, the weights' readers and the backend's interface.
#include <gmock/gmock.h>

#include <bit>
#include <cmath>

#include "backends/cpu/backend.h"
#include "support/editable_model.h"
#include "support/errors.h"
#include "support/formats.h"
#include "verify/drift.h"
#include "verify/self_check.h"

namespace isoline::verify {
namespace {

namespace cpu = backends::cpu;
using cpu::kPanelWidth;
using testing::AllOf;
using testing::HasSubstr;

const backends::Capacity kCapacity{.tokens = 64, .outputs = 64, .blocks = 1};
constexpr std::array kDTypes{DType::kF32, DType::kF16, DType::kBf16};
const std::vector<TokenId> kPrompt{5, 17, 203, 88, 5, 140, 61, 9, 177, 33, 120, 74, 2, 99, 150, 41};

// Kernels are plain functions, so the faulty ones share their state here.
struct {
  const cpu::Kernels& real = cpu::select_kernels();
  bool active = false;
  float size = 0;
  std::vector<float> frequencies;
} fault;

float gain() { return fault.active ? 1 + fault.size : 1; }

template <typename Edit>
void multiply_and(const cpu::GemmArgs& matmul, const Edit& change) {
  fault.real.multiply(matmul);
  for (size_t row = 0; fault.active && row < matmul.rows; ++row) {
    std::ranges::for_each(std::span(matmul.sums + row * matmul.sums_stride, kPanelWidth), change);
  }
}

void scale_matmuls(cpu::Kernels& kernels) {
  kernels.multiply = [](const cpu::GemmArgs& matmul) {
    multiply_and(matmul, [](float& sum) { sum *= gain(); });
  };
}

void flip_last_bits(cpu::Kernels& kernels) {
  kernels.multiply = [](const cpu::GemmArgs& matmul) {
    multiply_and(matmul,
                 [](float& sum) { sum = std::bit_cast<float>(std::bit_cast<uint32_t>(sum) ^ 1U); });
  };
}

void scale_norms(cpu::Kernels& kernels) {
  kernels.rms_norm = [](const float* x, const float* weight, size_t count, float epsilon,
                        cpu::Destination out) {
    std::vector<float> scaled(weight, weight + count);
    for (float& each : scaled) each *= gain();
    fault.real.rms_norm(x, scaled.data(), count, epsilon, out);
  };
}

// A factor on the result would cancel in the softmax, so this one is on the exponent.
void scale_exponents(cpu::Kernels& kernels) {
  kernels.softmax = [](const backends::cpu::SoftmaxArgs& args) {
    backends::cpu::SoftmaxArgs wrong = args;
    wrong.scale *= gain();
    fault.real.softmax(wrong);
  };
}

void rotate_further(cpu::Kernels& kernels) {
  kernels.rotate = [](const float* x, const float* cos, const float* sin, size_t half, float* out) {
    fault.real.rotate(x, cos, sin, half, out);
    if (!fault.active) return;
    std::vector<float> more(2 * half);
    for (size_t j = 0; j < half; ++j) {
      more[j] = std::cos(fault.size * fault.frequencies[j]);
      more[half + j] = std::sin(fault.size * fault.frequencies[j]);
    }
    fault.real.rotate(out, more.data(), &more[half], half, out);
  };
}

void scale_quant_matmuls(cpu::Kernels& kernels) {
  kernels.quant_gemm = [](const cpu::QuantGemmArgs& matmul) {
    fault.real.quant_gemm(matmul);
    for (float& sum : std::span(matmul.sums, matmul.rows * kPanelWidth)) sum *= gain();
  };
}

// Of the last residual term in the first run.
void scale_one_input_step(cpu::Kernels& kernels) {
  kernels.quantize_activations = [](const cpu::QuantizeArgs& rounding) {
    fault.real.quantize_activations(rounding);
    static_cast<cpu::ActivationBlock*>(rounding.out)[rounding.terms - 1].scale *= gain();
  };
}

// Each input of the first run lands on one of the two codes beside it, but not always the nearer.
void quantize_inward(cpu::Kernels& kernels) {
  kernels.quantize_activations = [](const cpu::QuantizeArgs& rounding) {
    const size_t length = backends::quant_block_length(rounding.format.code);
    std::vector<float> x(rounding.blocks * length);
    widen(rounding.x_encoding == cpu::Encoding::kBf16 ? DType::kBf16 : DType::kF32, rounding.x, x);
    float largest = 0;
    for (size_t k = 0; k < length; ++k) largest = std::max(largest, std::abs(x[k]));
    for (size_t k = 0; k < length && fault.active; ++k) {
      if (std::abs(x[k]) < largest) x[k] -= std::copysign(fault.size * largest / 127, x[k]);
    }
    cpu::QuantizeArgs moved = rounding;
    moved.x = reinterpret_cast<const std::byte*>(x.data());
    moved.x_encoding = cpu::Encoding::kF32;
    fault.real.quantize_activations(moved);
  };
}

void scale_float8_cache(cpu::Kernels& kernels) {
  kernels.encode = [](const float* x, size_t count, float scale, cpu::Destination out) {
    fault.real.encode(x, count, size_of(out.encoding) == 1 ? scale * gain() : scale, out);
  };
}

template <cpu::RunKind kKind>
void scale_run_steps(cpu::Kernels& kernels) {
  kernels.quantize_runs = [](const cpu::QuantizeRunsArgs& rounding) {
    fault.real.quantize_runs(rounding);
    for (cpu::ActivationRun& run : std::span(rounding.out, rounding.rows))
      run.scale *= rounding.kind == kKind ? gain() : 1;
  };
}

struct Quantized {
  std::string_view format = "Plain";
  std::optional<DType> cache;
  std::optional<size_t> activation_bits;
};

enum class Phase : uint8_t { kAny, kDecode };

// The CPU backend with a kernel replaced. The fault sets in after the first layer, so a message
// that names the right layer cannot be luck.
class FaultyBackend final : public backends::Backend {
 public:
  FaultyBackend(DType dtype, void (*plant)(cpu::Kernels&), float size, Phase phase,
                ThreadPool& pool, const Quantized& quantized = {})
      : model_(Json::object(), dtype), phase_(phase) {
    plant(kernels_);
    fault.size = size;
    for (const graph::Node& node : model_.graph().nodes) {
      if (const auto* rope = node.as<graph::Rope>()) fault.frequencies = rope->rotary->frequencies;
    }
    inner_ = cpu::make_backend(
        test::with_cache_scales(
            test::with_formats(model_.graph(), {test::format_named(quantized.format)})),
        {dtype, kCapacity, kernels_, quantized.cache, quantized.activation_bits}, pool);
  }

  MatrixView run(const backends::Step& step, const backends::Observer& observer) override {
    fault.active = false;
    return inner_->run(step, [&](const backends::Trace& trace) {
      if (observer) observer(trace);
      if (trace.group.nodes.back()->name == "model.layers.0.mlp.residual") {
        fault.active = phase_ == Phase::kAny || step.tokens.size() == 1;
      }
    });
  }
  backends::Rounding rounding() const override { return inner_->rounding(); }
  std::string describe() const override { return inner_->describe(); }

 private:
  test::EditableModel model_;
  Phase phase_;
  cpu::Kernels kernels_ = fault.real;
  std::unique_ptr<Backend> inner_;
};

class PlantedFault : public testing::TestWithParam<DType> {
 protected:
  // Such as "lm_head (linear; weights: bfloat16; avx2 kernels)".
  static std::string named(std::string_view op, std::string_view details) {
    return fmt::format("{} ({}; {} kernels)", op,
                       fmt::format(fmt::runtime(details), name_of(GetParam())), fault.real.name);
  }
  static std::string attention(const std::string& format = "{}") {
    return named("model.layers.1.self_attn",
                 "rms_norm + rope + attention; layer 1; " + format + " cache");
  }
  static std::string queries(const std::string& format = "{}") {
    return named("model.layers.1.self_attn.q_proj", "linear; layer 1; weights: " + format);
  }

  std::string verdict(backends::Backend& backend, Depth depth) {
    return test::error_of([&] { self_check(backend, kCapacity, kPrompt, depth, pool_); });
  }

  void expect_caught(backends::Backend& backend, const std::string& place) {
    EXPECT_THAT(verdict(backend, Depth::kQuick), HasSubstr("self-check failed at " + place));
    expect_caught_in_full(backend, place);
  }

  void expect_caught_in_full(backends::Backend& backend, const std::string& place) {
    EXPECT_THAT(verdict(backend, Depth::kFull), HasSubstr("self-check failed at " + place));
    EXPECT_THAT(trace_drift(backend, kCapacity, kPrompt, pool_).explain(0.01),
                HasSubstr("The first op to drift is " + place));
  }

  std::unique_ptr<backends::Backend> load() {
    return cpu::make_backend(model_.graph(), {GetParam(), kCapacity, fault.real}, pool_);
  }

  // The backend packs the weight as `mistake` leaves it; the reference then reads the true one.
  std::unique_ptr<backends::Backend> mispack(std::string_view weight,
                                             const test::EditableModel::Edit& mistake) {
    Matrix original;
    model_.edit(weight, [&](Matrix& values) { original = values; });
    model_.edit(weight, mistake);
    auto backend = load();
    model_.edit(weight, [&](Matrix& values) { values = original; });
    return backend;
  }

  // The same for a quantized model: mistake(codes) sees the rows of one matrix, all at once.
  std::unique_ptr<backends::Backend> mispack_codes(std::string_view format, const std::string& op,
                                                   void (*mistake)(checkpoint::QuantizedRows&,
                                                                   checkpoint::Rows)) {
    const auto plant = [&](const graph::Weight& matrix) {
      if (matrix.name() != op + ".weight") return matrix;
      return test::edit_codes(matrix, [=](checkpoint::QuantizedRows& codes, checkpoint::Rows rows) {
        if (fault.active) mistake(codes, rows);
      });
    };
    const graph::Graph graph = test::with_formats(model_.graph(), {test::format_named(format)});
    fault.active = true;
    auto backend = cpu::make_backend(test::with_matrices(graph, plant),
                                     {GetParam(), kCapacity, fault.real}, pool_);
    fault.active = false;
    return backend;
  }

  ThreadPool pool_{1};
  test::EditableModel model_{Json::object(), GetParam()};
};

constexpr const char* kPasses = "(no error)";

TEST_P(PlantedFault, OfSizeZeroIsNoFault) {
  for (const auto plant : {scale_matmuls, scale_norms, scale_exponents, rotate_further}) {
    FaultyBackend backend(GetParam(), plant, 0, Phase::kAny, pool_);
    EXPECT_EQ(verdict(backend, Depth::kFull), kPasses);
    EXPECT_EQ(trace_drift(backend, kCapacity, kPrompt, pool_).fault, std::nullopt);
  }
}

TEST_P(PlantedFault, MatmulOffByOnePartInTenThousand) {
  FaultyBackend backend(GetParam(), scale_matmuls, 1e-4F, Phase::kAny, pool_);
  expect_caught(backend, queries() + ", in prefill");
}

TEST_P(PlantedFault, NormOffByOnePartInTenThousand) {
  FaultyBackend backend(GetParam(), scale_norms, 1e-4F, Phase::kAny, pool_);
  expect_caught(backend, "model.layers.1.input_layernorm (rms_norm; layer 1; float32; ");
}

// Attention's weights are rounded to the format, and that hides anything finer.
TEST_P(PlantedFault, ExponentialSlightlyOff) {
  const float size = GetParam() == DType::kBf16 ? 0.05F : 0.005F;
  FaultyBackend backend(GetParam(), scale_exponents, size, Phase::kAny, pool_);
  expect_caught(backend, attention() + ", in prefill");
}

TEST_P(PlantedFault, RotaryPositionOffByOneInDecodeOnly) {
  FaultyBackend backend(GetParam(), rotate_further, 1, Phase::kDecode, pool_);
  expect_caught(backend, attention() + ", in decode");
}

TEST_P(PlantedFault, OneBitBetweenDecodeAndPrefill) {
  FaultyBackend backend(GetParam(), flip_last_bits, 0, Phase::kDecode, pool_);
  for (const Depth depth : {Depth::kQuick, Depth::kFull}) {
    EXPECT_THAT(verdict(backend, depth),
                AllOf(HasSubstr(queries()), HasSubstr("decode and prefill give different bits")));
  }
}

TEST_P(PlantedFault, SwappedPanels) {
  const auto swap = [](Matrix& weight) {
    for (size_t row = 0; row < kPanelWidth; ++row) {
      std::ranges::swap_ranges(weight.row(row), weight.row(kPanelWidth + row));
    }
  };
  expect_caught(*mispack("layers.1.self_attn.q_proj.weight", swap), queries());
  expect_caught(*mispack("layers.2.mlp.up_proj.weight", swap),
                named("model.layers.2.mlp.gate_up", "linear + swiglu; layer 2; weights: {}"));
  expect_caught(*mispack("lm_head.weight", swap), named("lm_head", "linear; weights: {}"));
}

TEST_P(PlantedFault, OneWrongElementOfAMatrix) {
  const auto backend = mispack("layers.1.mlp.down_proj.weight",
                               [](Matrix& weight) { weight.row(70)[148] += 0.01F; });
  expect_caught_in_full(
      *backend, named("model.layers.1.mlp.down_proj", "linear + add; layer 1; weights: {}"));
  EXPECT_THAT(verdict(*backend, Depth::kFull), HasSubstr("channel 70:"));
}

TEST_P(PlantedFault, OneWrongElementOfAnEmbeddingThatThePromptDoesNotRead) {
  const auto backend =
      mispack("embed_tokens.weight", [](Matrix& table) { table.row(210)[77] += 0.01F; });
  EXPECT_EQ(verdict(*backend, Depth::kQuick), kPasses);
  EXPECT_THAT(verdict(*backend, Depth::kFull),
              AllOf(HasSubstr(named("model.embed_tokens", "embedding; weights: {}")),
                    HasSubstr("token 210, channel 77:")));
}

// Whichever channels the quick check samples, it must blame the matrix and not what reads from it.
TEST_P(PlantedFault, OneWeightThatIsNotFinite) {
  for (const std::string op : {"model.layers.1.self_attn.q_proj", "lm_head"}) {
    for (const size_t channel : {30, 31}) {
      model_ = {Json::object(), GetParam()};
      model_.edit(op + ".weight", [&](Matrix& weight) { weight.row(channel)[3] = NAN; });
      EXPECT_THAT(verdict(*load(), Depth::kQuick),
                  AllOf(HasSubstr("failed at " + op), HasSubstr("weights are not finite")));
    }
  }
}

TEST_P(PlantedFault, OfSizeZeroIsNoFaultInAQuantizedModel) {
  for (const auto plant :
       {scale_quant_matmuls, scale_one_input_step, quantize_inward, scale_float8_cache}) {
    FaultyBackend backend(GetParam(), plant, 0, Phase::kAny, pool_, {"Int4In32", DType::kE4m3, 8});
    EXPECT_EQ(verdict(backend, Depth::kFull), kPasses);
    EXPECT_EQ(trace_drift(backend, kCapacity, kPrompt, pool_).fault, std::nullopt);
  }
}

// Far below what rounding the inputs costs, which the check must therefore repeat and not allow
// for.
TEST_P(PlantedFault, QuantizedMatmulOffByOnePartInTenThousand) {
  for (const auto& [format, description] : {std::pair{"Int8", "int8"},
                                            {"Int4In128WithZeros", "int4 with zero points"},
                                            {"Int4In24Reordered", "int4 in groups of 24"},
                                            {"RotatedInt8", "rotated int8"},
                                            {"RotatedInt4", "rotated int4"},
                                            {"Nvfp4", "fp4 in groups of 16"}}) {
    FaultyBackend backend(GetParam(), scale_quant_matmuls, 1e-4F, Phase::kAny, pool_,
                          {format, {}, 8});
    expect_caught(backend, queries(description) + ", in prefill");
  }
  FaultyBackend backend(GetParam(), scale_matmuls, 1e-4F, Phase::kAny, pool_, {"Fp8In24"});
  expect_caught(backend, queries("fp8 in groups of 24") + ", in prefill");
}

// Rounding a softmax's weights to bytes moves the result by as much.
TEST_P(PlantedFault, StepOfInt8AttentionOffByOnePartInAHundred) {
  using enum cpu::RunKind;
  for (const auto plant :
       {scale_run_steps<kQueries>, scale_run_steps<kCached>, scale_run_steps<kWeights>}) {
    FaultyBackend sound(GetParam(), plant, 0, Phase::kAny, pool_, {.cache = DType::kInt8});
    EXPECT_EQ(verdict(sound, Depth::kFull), kPasses);
    FaultyBackend backend(GetParam(), plant, 0.01F, Phase::kAny, pool_, {.cache = DType::kInt8});
    expect_caught(backend, attention("int8") + ", in prefill");
  }
}

TEST_P(PlantedFault, InputsRoundedToTheFartherCode) {
  FaultyBackend backend(GetParam(), quantize_inward, 0.1F, Phase::kAny, pool_, {"Int8", {}, 8});
  expect_caught(backend, queries("int8") + ", in prefill");
}

TEST_P(PlantedFault, SecondTermOfOneBlockLostInDecodeOnly) {
  FaultyBackend backend(GetParam(), scale_one_input_step, -1, Phase::kDecode, pool_,
                        {"Int4In32", {}, 16});
  expect_caught(backend, queries("int4 in groups of 32") + ", in decode");
}

TEST_P(PlantedFault, Float8CacheScaleSlightlyOff) {
  for (const DType cache : test::kFloat8Types) {
    FaultyBackend backend(GetParam(), scale_float8_cache, 0.02F, Phase::kAny, pool_,
                          {.cache = cache});
    expect_caught(backend, attention(std::string(name_of(cache))) + ", in prefill");
  }
}

TEST_P(PlantedFault, OneWrongBitOfOneCode) {
  const std::string op = "model.layers.1.mlp.down_proj";
  for (const auto& [format, description] : {std::pair{"Int8", "int8"},
                                            {"Int4In32", "int4 in groups of 32"},
                                            {"RotatedInt8", "rotated int8"},
                                            {"RotatedInt4", "rotated int4"},
                                            {"Mxfp4", "fp4 in groups of 32"}}) {
    const auto backend = mispack_codes(format, op, [](auto& read, checkpoint::Rows rows) {
      for (size_t i = 0; i < rows.size(); ++i) {
        if (rows[i] == 70) read.codes.at(i * 149 + 148) ^= 1U;
      }
    });
    expect_caught_in_full(
        *backend, named(op, fmt::format("linear + add; layer 1; weights: {}", description)));
    EXPECT_THAT(verdict(*backend, Depth::kFull), HasSubstr("channel 70:"));
  }
}

// GPTQ's first format stores them less one.
TEST_P(PlantedFault, ZeroPointsOffByOne) {
  const std::string op = "model.layers.1.mlp.down_proj";
  const auto backend = mispack_codes("Int4In128WithZeros", op, [](auto& read, checkpoint::Rows) {
    for (uint8_t& zero : read.zeros) --zero;
  });
  expect_caught(
      *backend,
      named(op, "linear + add; layer 1; weights: int4 in groups of 128 with zero points"));
}

INSTANTIATE_TEST_SUITE_P(, PlantedFault, testing::ValuesIn(kDTypes),
                         [](const auto& each) { return std::string(name_of(each.param)); });

}  // namespace
}  // namespace isoline::verify
