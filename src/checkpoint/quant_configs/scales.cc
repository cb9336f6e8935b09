#include "checkpoint/quant_configs/scales.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace isoline::checkpoint {
namespace {

using Scales = Scheme::Scales;

// FP8 codes reach 448, so this scale would mean weights of 28,672, and no trained model has those.
constexpr float kLargestInverseScale = 64;

// The first of the names that is stored, else the first.
std::string spelling(const Ledger& ledger, const std::string& module,
                     std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (ledger.find(module + "." + name) != nullptr) return module + "." + name;
  }
  return module + "." + *names.begin();
}

// Despite its name, weight_scale_inv multiplies as the others do.
std::string scale_name(const Ledger& ledger, const Module& module, const Scheme& scheme) {
  if (scheme.packing != Scheme::Packing::kBytes) return module.name + "." + scheme.scale_name;
  return spelling(ledger, module.name,
                  {scheme.scale_name, "weight_scale", "weight_scale_inv", "scale"});
}

// One for each head, or one for all. Ones, if the tensor cannot be read.
std::vector<float> read_positive(const StoredTensor& tensor, size_t heads) {
  const DType dtype = tensor.expect_floats();
  tensor.expect_shape({{1}, {}, {1, 1}, {heads, 1, 1}, {heads}});
  std::vector<float> values(tensor.bytes / size_of(dtype), 1);
  if (tensor.file) widen(dtype, tensor.read().data(), values);
  for (const float value : values) {
    if (!std::isnormal(value) || value < 0) {
      tensor.reject(fmt::format("holds {}, and a scale must be finite and above zero", value));
    }
  }
  values.resize(heads, float{values[0]});
  return values;
}

void set_aside_scale(Ledger& ledger, const std::string& name, size_t heads = 1) {
  read_positive(ledger.take(name), heads);
  ledger.set_aside(name, "activations keep a finer precision than it is for");
}

void set_aside_input_scales(Ledger& ledger, const std::string& module, Need need) {
  const std::string name =
      spelling(ledger, module, {"input_scale", "activation_scale", "input_global_scale"});
  if (need == Need::kAbsent || (need == Need::kOptional && ledger.find(name) == nullptr)) return;
  set_aside_scale(ledger, name);
  if (const std::string zero = module + ".input_zero_point"; ledger.find(zero) != nullptr) {
    ledger.take(zero).expect_shape({{1}, {}});
    ledger.set_aside(zero, ledger.tensors_set_aside().at(name));
  }
}

}  // namespace

StoredScales::StoredScales(Ledger& ledger, const Module& module, const Scheme& scheme)
    : kind_(scheme.scales),
      groups_(ceil_div(module.columns, scheme.group.value_or(module.columns))) {
  const size_t block = scheme.block_rows.value_or(module.rows);
  const size_t blocks = ceil_div(module.rows, block);
  const bool transposed =
      scheme.packing == Scheme::Packing::kGptq || scheme.packing == Scheme::Packing::kAwq;
  table_ = {ledger.take(scale_name(ledger, module, scheme)), blocks, block, transposed};

  const StoredTensor& tensor = table_.tensor;
  std::vector<Shape> shapes{{groups_, blocks}};
  if (!transposed) {
    shapes = {{blocks, groups_}, {blocks, 1, groups_, 1}};
    if (groups_ == 1) shapes.push_back({blocks});
    if (groups_ * blocks == 1) shapes.emplace_back();
  }
  tensor.expect_shape(shapes);

  if (tensor.type == "F8_E8M0" && kind_ == Scales::kFloats && !transposed)
    kind_ = Scales::kExponents;
  if (kind_ == Scales::kExponents) {
    tensor.expect_type({"U8", "F8_E8M0"});
  } else if (kind_ == Scales::kFloats) {
    type_ = tensor.expect_floats();
  } else {
    tensor.expect_type({"F8_E4M3"});
    type_ = DType::kE4m3;
    const char* global = kind_ == Scales::kOverGlobal ? ".weight_global_scale" : ".weight_scale_2";
    global_ = read_positive(ledger.take(module.name + global), 1)[0];
  }
  set_aside_input_scales(ledger, module.name, scheme.input_scale);
}

void StoredScales::read(Rows rows, QuantizedRows& out) const {
  const StoredTensor& tensor = table_.tensor;
  const bool may_be_inverted = tensor.name.ends_with("_inv");
  const ChannelTable::Selection stored = table_.read(rows);
  out.scales = Matrix(rows.size(), groups_);
  for (size_t i = 0; i < rows.size(); ++i) {
    const std::span<float> scales = out.scales.row(i);
    if (kind_ == Scales::kExponents) {
      std::transform(stored.line(i), stored.line(i) + groups_, scales.begin(), [](std::byte code) {
        return std::bit_cast<float>(std::to_integer<uint32_t>(code) << 23U);
      });
    } else {
      widen(type_, stored.line(i), scales);
    }
    for (const float scale : scales) {
      if (!std::isfinite(scale)) {
        tensor.reject(fmt::format("is not finite: it holds {} for row {}", scale, rows[i]));
      }
      if (may_be_inverted && scale > kLargestInverseScale) {
        tensor.reject(
            fmt::format("holds {}, which is too large: it must multiply the weights, "
                        "and seems to hold the reciprocals",
                        scale));
      }
    }
  }
  if (kind_ == Scales::kOverGlobal) out.divisor = global_;
  if (type_ == DType::kE4m3)
    out.factors.assign(rows.size(), kind_ == Scales::kOverGlobal ? 1 : global_);
}

std::optional<Scheme> unannounced_scheme(const Ledger& ledger, const Module& module) {
  const StoredTensor* codes = ledger.find(module.name + ".weight");
  if (codes == nullptr || (codes->type != "F8_E4M3" && codes->type != "I8")) return std::nullopt;
  Scheme scheme{.packing = Scheme::Packing::kBytes,
                .code = codes->type == "I8" ? Code::kUint8 : Code::kE4m3,
                .scale_name = "scale",
                .input_scale = Need::kOptional};
  const StoredTensor* scales = ledger.find(scale_name(ledger, module, scheme));
  if (scales == nullptr) {
    codes->reject(
        fmt::format("is stored as {}, but the config does not quantize it and there is "
                    "no {}.scale",
                    codes->type, module.name));
  }
  if (scales->shape.empty() || scales->shape[0] == 1) scheme.block_rows.reset();
  return scheme;
}

CacheScales take_cache_scales(Ledger& ledger, const std::string& attention, size_t heads,
                              Need need) {
  const std::string keys =
      spelling(ledger, attention, {"k_scale", "k_proj.k_scale", "k_proj.output_scale", "kv_scale"});
  const std::string values =
      spelling(ledger, attention, {"v_scale", "v_proj.v_scale", "v_proj.output_scale", "kv_scale"});
  if (need != Need::kRequired && ledger.find(keys) == nullptr && ledger.find(values) == nullptr) {
    return {};
  }
  CacheScales scales{.keys = read_positive(ledger.take(keys), heads)};
  scales.values = values == keys ? scales.keys : read_positive(ledger.take(values), heads);

  for (const char* suffix : {".q_scale", ".q_proj.q_scale", ".q_proj.output_scale"}) {
    if (const StoredTensor* queries = ledger.find(attention + suffix)) {
      const size_t count = queries->shape.empty() ? 1 : std::max<size_t>(queries->shape[0], 1);
      set_aside_scale(ledger, attention + suffix, count);
    }
  }
  for (const char* suffix : {".q_zero_point", ".k_zero_point", ".v_zero_point"}) {
    ledger.set_aside_if_zero(attention + suffix);
  }
  return scales;
}

}  // namespace isoline::checkpoint
