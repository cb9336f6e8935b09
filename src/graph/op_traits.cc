#include "graph/op_traits.h"

namespace isoline::graph {
namespace {

using enum OpTraits::Reads;

struct ActivationNames {
  std::string_view alone;
  std::string_view gated;
};

constexpr ActivationNames names_of(ActivationFn fn) {
  switch (fn) {
    case ActivationFn::kIdentity: break;
    case ActivationFn::kSilu: return {"silu", "swiglu"};
    case ActivationFn::kSigmoid: return {"sigmoid", "sigmoid_gate"};
    case ActivationFn::kGelu:
    case ActivationFn::kGeluByTanh: return {"gelu", "geglu"};
    case ActivationFn::kQuickGelu: return {"gelu", "swiglu"};
    case ActivationFn::kTanh: return {"tanh", "tanh_gate"};
    case ActivationFn::kSignedRoot: return {"signed_root", "signed_root_gate"};
  }
  return {"identity", "bilinear"};
}

constexpr OpTraits elementwise(std::string_view name) {
  return {.name = name, .reads = kSameColumn, .is_row_wise = true};
}

constexpr OpTraits matmul(std::string_view name) {
  return {.name = name, .reads = kAllColumns, .is_row_wise = true, .is_matmul = true};
}

constexpr OpTraits indivisible(std::string_view name, bool is_row_wise) {
  return {.name = name, .reads = kAllColumns, .is_row_wise = is_row_wise, .is_indivisible = true};
}

// It has no default, so an op that is missing here does not compile.
struct TraitsTable {
  OpTraits operator()(const Embedding& /*op*/) const { return indivisible("embedding", false); }
  OpTraits operator()(const PositionEmbedding& /*op*/) const {
    return indivisible("position_embedding", false);
  }
  OpTraits operator()(const Input& /*op*/) const { return indivisible("input", false); }
  OpTraits operator()(const Inject& /*op*/) const { return indivisible("inject", false); }
  OpTraits operator()(const Norm& op) const {
    return {op.kind == Norm::Kind::kRms ? "rms_norm" : "layer_norm", kSomeColumns, true};
  }
  OpTraits operator()(const Linear& /*op*/) const { return matmul("linear"); }
  OpTraits operator()(const HeadLinear& /*op*/) const {
    return {"head_linear", kSomeColumns, true};
  }
  OpTraits operator()(const Rope& /*op*/) const { return {"rope", kSomeColumns}; }
  OpTraits operator()(const Attention& /*op*/) const { return {"attention", kSomeColumns}; }
  OpTraits operator()(const Convolution& /*op*/) const { return {"convolution", kSameColumn}; }
  OpTraits operator()(const GatedDelta& /*op*/) const { return {"gated_delta", kSomeColumns}; }
  OpTraits operator()(const TopKRouter& /*op*/) const { return indivisible("route", true); }
  OpTraits operator()(const Dispatch& /*op*/) const { return matmul("dispatch"); }
  OpTraits operator()(const Combine& /*op*/) const { return matmul("combine"); }
  // Not row-wise: dropping rows before a slice would copy columns that no rank makes.
  OpTraits operator()(const Slice& /*op*/) const { return {"slice", kSomeColumns}; }
  OpTraits operator()(const Unary& op) const { return elementwise(names_of(op.fn).alone); }
  OpTraits operator()(const Glu& op) const { return elementwise(names_of(op.fn).gated); }
  OpTraits operator()(const Clamp& /*op*/) const { return elementwise("clamp"); }
  OpTraits operator()(const Mul& /*op*/) const { return elementwise("mul"); }
  OpTraits operator()(const Scale& /*op*/) const { return elementwise("scale"); }
  OpTraits operator()(const Add& /*op*/) const { return elementwise("add"); }
  OpTraits operator()(const SelectOutputs& /*op*/) const { return elementwise("select_outputs"); }
  OpTraits operator()(const PatchMerge& /*op*/) const { return indivisible("patch_merge", false); }
  OpTraits operator()(const Concat& /*op*/) const { return indivisible("concat", true); }
  OpTraits operator()(const AllGather& /*op*/) const { return {"all_gather", kSomeColumns}; }
};

}  // namespace

OpTraits traits_of(const Op& op) { return std::visit(TraitsTable(), op); }

}  // namespace isoline::graph
