// A false alarm stops a sound model from being served, so it is as bad as a missed fault.
#include "verify/self_check.h"

#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "backends/cpu/backend.h"
#include "backends/reference/backend.h"
#include "base/random.h"
#include "graph/quantize.h"
#include "support/cpu_capacity.h"
#include "support/editable_model.h"
#include "support/errors.h"
#include "support/formats.h"
#include "verify/drift.h"

namespace isoline::verify {
namespace {

namespace cpu = backends::cpu;
using test::EditableModel;
using testing::HasSubstr;

const backends::Capacity kRoomy{.tokens = 64, .outputs = 64, .blocks = 2};
const std::vector<TokenId> kShortPrompt{5, 17, 203, 88, 5, 140, 61, 9};

EditableModel::Edit times(float factor) {
  return [=](Matrix& weight) {
    for (float& value : weight.values()) value *= factor;
  };
}

EditableModel::Edit column_times(size_t column, float factor) {
  return [=](Matrix& weight) {
    for (size_t row = 0; row < weight.rows(); ++row) weight.row(row)[column] *= factor;
  };
}

struct Weights {
  const char* name;
  void (*shape)(EditableModel&);
};

// What trained checkpoints are known to hold, and some extremes beyond that.
constexpr std::array<Weights, 10> kWeights{{
    {"Ordinary", [](EditableModel&) {}},
    {"OutliersInTheResidual",
     [](EditableModel& model) {
       model.edit("embed_tokens.weight", column_times(3, 1e5F));
       model.edit("layernorm.weight", column_times(7, 100));
     }},
    {"OutliersInTheMlp",
     [](EditableModel& model) {
       for (const char* name : {"gate_proj.weight", "up_proj.weight", "down_proj.weight"}) {
         model.edit(name, [](Matrix& weight) {
           for (float& value : weight.row(5)) value *= 200;
         });
       }
     }},
    {"KeysInTheHundreds",
     [](EditableModel& model) {
       model.edit("k_proj.bias", times(400));
       model.edit("q_proj.bias", times(30));
       model.edit("k_norm.weight", column_times(1, 100));
     }},
    {"ZeroRows",
     [](EditableModel& model) {
       model.edit("weight", [](Matrix& weight) {
         for (size_t row = 1; row < weight.rows(); row += 2) std::ranges::fill(weight.row(row), 0);
       });
     }},
    {"Small", [](EditableModel& model) { model.edit("proj.weight", times(1e-5F)); }},
    {"SquaresThatUnderflow", [](EditableModel& model) { model.edit("", times(1e-19F)); }},
    {"Denormal",
     [](EditableModel& model) {
       model.edit("embed_tokens.weight", times(1e-37F));
       model.edit("up_proj.weight", times(1e-37F));
     }},
    {"AllOfOneSign",
     [](EditableModel& model) {
       model.edit("", [](Matrix& weight) {
         for (float& value : weight.values()) value = std::abs(value);
       });
     }},
    {"AllEqual",
     [](EditableModel& model) {
       model.edit("", [](Matrix& weight) { std::ranges::fill(weight.values(), 0.1F); });
     }},
}};

class NoFalseAlarm : public testing::TestWithParam<Weights> {
 protected:
  template <typename T>
  T pick(const std::vector<T>& choices) {
    return choices[random_() % choices.size()];
  }

  Json draw_config() {
    Json config = {{"model_type", pick<std::string>({"llama", "qwen2", "qwen3"})},
                   {"num_hidden_layers", 2},
                   {"hidden_size", pick<int>({9, 64, 78})},
                   {"intermediate_size", pick<int>({17, 149, 1100})},
                   {"num_key_value_heads", pick<int>({1, 2, 6})},
                   {"head_dim", pick<int>({2, 22, 128})},
                   {"attention_bias", pick<int>({0, 1}) == 1},
                   {"mlp_bias", pick<int>({0, 1}) == 1},
                   {"tie_word_embeddings", pick<int>({0, 1}) == 1}};
    if (config["model_type"] != "llama") {
      config.update({{"use_sliding_window", true},
                     {"sliding_window", pick<int>({1, 5, 100})},
                     {"max_window_layers", 1}});
    }
    return config;
  }

  // The weights as --quantization leaves them, or random codes among the model's norms and biases.
  graph::Graph draw_quantization(graph::Graph graph) {
    using checkpoint::Code;
    using checkpoint::Granularity;
    if (pick<int>({0, 1}) == 1) graph = test::with_cache_scales(graph);
    if (pick<int>({0, 1, 2}) == 0)
      return test::with_formats(graph, test::kFormats, random_() % 100);
    const auto rule = pick<checkpoint::Rule>({{Code::kE4m3, Granularity::kTensor},
                                              {Code::kE4m3, Granularity::kChannel},
                                              {Code::kUint8, Granularity::kChannel},
                                              {Code::kUint8, Granularity::kRotated},
                                              {Code::kUint4, Granularity::kRotated}});
    return graph::quantize(graph, {rule, pick<int>({0, 1}) == 1});
  }

  std::mt19937_64 random_{RandomStream(GetParam().name).bits(0)};
  ThreadPool pool_{1};
};

TEST_P(NoFalseAlarm, InAnyFamilyFormatInstructionSetOrCapacity) {
  const std::vector dtypes{DType::kF32, DType::kF16, DType::kBf16};
  for (size_t round = 0; round < 18; ++round) {
    const Json config = draw_config();
    const DType stored = pick(dtypes);
    const size_t tokens = pick<size_t>({1, 2, 7, 64});
    const cpu::Options options{dtypes[round % dtypes.size()],
                               {tokens, pick<size_t>({1, tokens}), 1},
                               *pick(cpu::supported_kernels())};
    std::vector<TokenId> prompt(pick<size_t>({1, 2, 3, 17, 30}));
    for (TokenId& token : prompt) token = static_cast<TokenId>(random_() % 211);
    const Depth depth = pick<Depth>({Depth::kQuick, Depth::kFull, Depth::kFull});

    EditableModel model(config, stored);
    GetParam().shape(model);
    const auto backend = cpu::make_backend(model.graph(), options, pool_);
    EXPECT_EQ(test::error_of([&] { self_check(*backend, options.capacity, prompt, depth, pool_); }),
              "(no error)")
        << "round " << round << ": " << config.dump();
  }
}

TEST_P(NoFalseAlarm, InAnyQuantizationActivationWidthOrCache) {
  for (size_t round = 0; round < 12; ++round) {
    const Json config = draw_config();
    const size_t tokens = pick<size_t>({1, 7, 64});
    const cpu::Options options{test::kDTypes[round % test::kDTypes.size()],
                               {tokens, tokens, 1},
                               *pick(cpu::supported_kernels()),
                               pick<std::optional<DType>>({{}, DType::kE4m3, DType::kE5m2}),
                               pick<size_t>({8, 16, 24})};
    std::vector<TokenId> prompt(pick<size_t>({1, 3, 9}));
    for (TokenId& token : prompt) token = static_cast<TokenId>(random_() % 211);

    EditableModel model(config, pick<DType>({DType::kF16, DType::kBf16}));
    GetParam().shape(model);
    const auto backend = cpu::make_backend(draw_quantization(model.graph()), options, pool_);
    const auto check = [&] { self_check(*backend, options.capacity, prompt, Depth::kFull, pool_); };
    EXPECT_EQ(test::error_of(check), "(no error)") << "round " << round << ": " << config.dump();
  }
}

TEST_P(NoFalseAlarm, InAnyMoEOrHybrid) {
  for (size_t round = 0; round < 6; ++round) {
    Json config = test::hybrid_config();
    config.update({{"model_type", pick<std::string>({"qwen3_next", "qwen3_5_moe_text"})},
                   {"num_hidden_layers", 2},
                   {"hidden_size", pick<int>({9, 64})},
                   {"linear_key_head_dim", pick<int>({1, 7, 64})},
                   {"linear_conv_kernel_dim", pick<int>({1, 4})},
                   {"num_experts_per_tok", pick<int>({1, 2, 5})}});
    std::vector<TokenId> prompt(pick<size_t>({1, 3, 24}));
    const size_t kinds = pick<size_t>({1, 211});  // A repeated token fills the state fastest.
    for (TokenId& token : prompt) token = static_cast<TokenId>(random_() % kinds);

    EditableModel model(config, DType::kBf16);
    model.edit("A_log", times(pick<float>({-20, -3, 3})));
    model.edit("mlp.gate.weight", times(pick<float>({1, 100})));
    GetParam().shape(model);
    const graph::Graph graph = round < 4 ? model.graph() : draw_quantization(model.graph());
    const cpu::Options options = test::sized_for(
        graph, {round % 2 == 0 ? DType::kF32 : DType::kBf16, {}, cpu::select_kernels()},
        prompt.size(), pick<size_t>({2, 64}));
    const auto backend = cpu::make_backend(graph, options, pool_);
    const Depth depth = pick<Depth>({Depth::kQuick, Depth::kFull});
    EXPECT_EQ(test::error_of([&] { self_check(*backend, options.capacity, prompt, depth, pool_); }),
              "(no error)")
        << "round " << round << ": " << config.dump();
  }
}

// The drift of a long sequence crosses blocks and the segments of attention.
TEST_P(NoFalseAlarm, WhenTracingALongSequence) {
  std::vector<TokenId> tokens(270);
  for (TokenId& token : tokens) token = static_cast<TokenId>(random_() % 211);
  for (const DType dtype : {DType::kF32, DType::kBf16}) {
    EditableModel model({{"model_type", "qwen2"}, {"num_hidden_layers", 1}}, dtype);
    GetParam().shape(model);
    const cpu::Options options{dtype, {100, 100, 5}, cpu::select_kernels()};
    const auto backend = cpu::make_backend(model.graph(), options, pool_);
    EXPECT_EQ(trace_drift(*backend, options.capacity, tokens, pool_).fault, std::nullopt);
  }
}

TEST_P(NoFalseAlarm, WhenTracingALongSequenceThroughAFloat8Cache) {
  std::vector<TokenId> tokens(270);
  for (TokenId& token : tokens) token = static_cast<TokenId>(random_() % 211);
  EditableModel model({{"model_type", "qwen2"}, {"num_hidden_layers", 1}}, DType::kBf16);
  GetParam().shape(model);
  const cpu::Options options{pick<DType>({DType::kF32, DType::kBf16}),
                             {100, 100, 5},
                             cpu::select_kernels(),
                             pick<DType>({DType::kE4m3, DType::kE5m2})};
  const auto backend = cpu::make_backend(draw_quantization(model.graph()), options, pool_);
  EXPECT_EQ(trace_drift(*backend, options.capacity, tokens, pool_).fault, std::nullopt);
}

TEST_P(NoFalseAlarm, ThroughAnInt8Cache) {
  for (size_t round = 0; round < 8; ++round) {
    Json config = draw_config();
    std::vector<TokenId> tokens(round == 0 ? 270 : pick<size_t>({1, 3, 24, 70}));
    for (TokenId& token : tokens) token = static_cast<TokenId>(random_() % 211);
    if (round == 0) config.update({{"num_hidden_layers", 1}, {"intermediate_size", 17}});
    EditableModel model(config, DType::kBf16);
    GetParam().shape(model);
    const size_t chunk = round == 0 ? 100 : pick<size_t>({2, 100});
    const cpu::Options options{test::kDTypes[round % test::kDTypes.size()],
                               {chunk, chunk, 10},
                               cpu::select_kernels(),
                               DType::kInt8};
    const auto backend = cpu::make_backend(model.graph(), options, pool_);
    EXPECT_EQ(trace_drift(*backend, options.capacity, tokens, pool_).fault, std::nullopt)
        << "round " << round << ": " << config.dump();
  }
}

INSTANTIATE_TEST_SUITE_P(, NoFalseAlarm, testing::ValuesIn(kWeights),
                         [](const auto& each) { return each.param.name; });

class SelfCheck : public testing::Test {
 protected:
  SelfCheckReport check(Depth depth, const std::vector<TokenId>& prompt = kShortPrompt) {
    const auto backend =
        cpu::make_backend(model_.graph(), {DType::kBf16, kRoomy, cpu::select_kernels()}, pool_);
    return self_check(*backend, kRoomy, prompt, depth, pool_);
  }

  ThreadPool pool_{2};
  EditableModel model_{Json::object(), DType::kBf16};
};

TEST_F(SelfCheck, PerplexityOfAModelThatGuessesIsTheSizeOfItsVocabulary) {
  model_.edit("lm_head.weight", times(0));
  EXPECT_NEAR(check(Depth::kQuick).perplexity, 211, 1e-3);
}

TEST_F(SelfCheck, RefusesAnEmptyPrompt) {
  EXPECT_THAT(test::error_of([&] { check(Depth::kQuick, {}); }), HasSubstr("no tokens"));
}

TEST_F(SelfCheck, PassesTheReferenceBackendItself) {
  const auto backend = backends::reference::make_backend(model_.graph(), pool_);
  EXPECT_GT(self_check(*backend, kRoomy, kShortPrompt, Depth::kFull, pool_).values_compared, 0);
}

TEST(Drift, FindsNoFaultInAnAverageOfThousandsOfEqualValues) {
  EditableModel model({{"num_hidden_layers", 1}, {"num_attention_heads", 2}, {"head_dim", 2}},
                      DType::kF32);
  model.edit("q_proj.weight", times(0));
  ThreadPool pool(1);
  const cpu::Options options{DType::kF32, {512, 512, 64}, cpu::select_kernels()};
  const auto backend = cpu::make_backend(model.graph(), options, pool);
  EXPECT_EQ(trace_drift(*backend, options.capacity, std::vector(4096, 5), pool).fault,
            std::nullopt);
}

TEST(Drift, TellsRoundingFromOtherExpectations) {
  const Drift drift{.ops = {{"first", 0, 0.001}, {"second", 1, 0.02}, {"head", {}, 0.03}}};
  EXPECT_THAT(drift.explain(0.01), testing::ContainsRegex("is second, by 0.02;.*rounding"));
  EXPECT_THAT(drift.explain(0.05), HasSubstr("may come from another checkpoint"));
}

}  // namespace
}  // namespace isoline::verify
