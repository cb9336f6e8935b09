#include "checkpoint/quant_configs/stored_matrix.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "base/float8.h"
#include "checkpoint/quant_configs/scales.h"

namespace isoline::checkpoint {
namespace {

constexpr uint8_t kSignBit = 0x80;  // Flipping it turns a signed byte into a code.

size_t slots_of(Code code) { return 32 / bits_of(code); }

ChannelTable take_codes(Ledger& ledger, const Module& module, const Scheme& scheme) {
  const size_t rows = module.rows;
  const size_t columns = module.columns;
  const size_t slots = slots_of(scheme.code);
  const auto take = [&](const char* suffix, const char* type, const Shape& shape) {
    StoredTensor tensor = ledger.take(module.name + suffix);
    tensor.expect_type({type});
    tensor.expect_shape({shape});
    return tensor;
  };
  switch (scheme.packing) {
    case Scheme::Packing::kBytes:
      return {take(".weight", is_integer(scheme.code) ? "I8" : "F8_E4M3", {rows, columns}), rows};
    case Scheme::Packing::kModelOpt:
      return {take(".weight", "U8", {rows, ceil_div(columns, 2)}), rows};
    case Scheme::Packing::kGptq:
      return {take(".qweight", "I32", {ceil_div(columns, slots), rows}), rows, 1, true};
    case Scheme::Packing::kAwq: {
      const size_t words = ceil_div(rows, slots);
      return {take(".qweight", "I32", {columns, words}), words, slots, true};
    }
    default:
      if (scheme.code == Code::kE2m1) {
        return {take(".weight_packed", "U8", {rows, ceil_div(columns, 2)}), rows};
      }
      return {take(".weight_packed", "I32", {rows, ceil_div(columns, slots)}), rows};
  }
}

std::optional<ChannelTable> take_zeros(Ledger& ledger, const Module& module, const Scheme& scheme,
                                       size_t groups) {
  const size_t slots = slots_of(scheme.code);
  const size_t words = ceil_div(module.rows, slots);
  if (scheme.packing == Scheme::Packing::kGptq || scheme.packing == Scheme::Packing::kAwq) {
    const StoredTensor tensor = ledger.take(module.name + ".qzeros");
    tensor.expect_type({"I32"});
    tensor.expect_shape({{groups, words}});
    return ChannelTable{tensor, words, slots, true};
  }
  if (scheme.symmetric) return std::nullopt;

  const StoredTensor tensor = ledger.take(module.name + ".weight_zero_point");
  if (scheme.packing == Scheme::Packing::kCompressed && tensor.type == "I32" &&
      scheme.block_rows == 1) {
    tensor.expect_shape({{words, groups}});
    return ChannelTable{tensor, words, slots};
  }
  const size_t block = scheme.block_rows.value_or(module.rows);
  const size_t blocks = ceil_div(module.rows, block);
  tensor.expect_type({"I8"});
  tensor.expect_shape({{blocks, groups}, groups == 1 ? Shape{blocks} : Shape{blocks, groups}});
  return ChannelTable{tensor, blocks, block};
}

void take_shape(Ledger& ledger, const Module& module) {
  const std::string name = module.name + ".weight_shape";
  if (ledger.find(name) == nullptr) return;
  const StoredTensor tensor = ledger.take(name);
  tensor.expect_shape({{2}});
  const std::vector<int64_t> stated = tensor.read_integers();
  if (tensor.file && Shape(stated.begin(), stated.end()) != Shape{module.rows, module.columns}) {
    tensor.reject(fmt::format("holds [{}, {}], but config.json calls for [{}, {}]", stated[0],
                              stated[1], module.rows, module.columns));
  }
}

void take_reordering(Ledger& ledger, const Module& module, const Scheme& scheme,
                     Quantization& format) {
  const std::string name =
      module.name + (scheme.packing == Scheme::Packing::kGptq ? ".g_idx" : ".weight_g_idx");
  const size_t groups = format.groups(module.columns);
  if (!is_integer(scheme.code)) {
    if (scheme.reordered) fail("{}: activation order is supported only for integers", name);
    return;
  }
  if (ledger.find(name) == nullptr && (!scheme.reordered || groups == 1)) return;

  const StoredTensor tensor = ledger.take(name);
  tensor.expect_shape({{module.columns}});
  std::vector<uint32_t> group_of;
  std::vector<size_t> sizes(groups);
  for (const int64_t group : tensor.read_integers()) {
    if (group < 0 || static_cast<size_t>(group) >= groups) {
      tensor.reject(fmt::format("names group {}, and there are {}", group, groups));
    }
    if (++sizes[group] > format.group) {
      tensor.reject(fmt::format("puts more than {} columns in group {}", format.group, group));
    }
    group_of.push_back(static_cast<uint32_t>(group));
  }
  size_t column = 0;
  if (std::ranges::all_of(group_of, [&](size_t g) { return g == column++ / format.group; })) return;
  if (!scheme.reordered) tensor.reject("is out of order, but the config has no activation order");
  format.reordering = std::make_shared<const std::vector<uint32_t>>(std::move(group_of));
}

class StoredMatrix {
 public:
  StoredMatrix(Ledger& ledger, const Module& module, const Scheme& scheme)
      : scheme_(scheme),
        columns_(module.columns),
        format_(format_of(scheme, module)),
        codes_(take_codes(ledger, module, scheme)),
        scales_(ledger, module, scheme),
        zeros_(take_zeros(ledger, module, scheme, format_.groups(columns_))) {
    format_.scale_type = scales_.type();
    take_reordering(ledger, module, scheme, format_);
    if (scheme.packing == Scheme::Packing::kCompressed) take_shape(ledger, module);
  }

  const Quantization& format() const { return format_; }

  QuantizedRows read(Rows rows) const {
    QuantizedRows out{.codes = read_codes(rows)};
    scales_.read(rows, out);
    if (zeros_) out.zeros = read_zeros(rows, out.scales);
    return out;
  }

 private:
  std::vector<uint8_t> read_codes(Rows rows) const {
    const ChannelTable::Selection stored = codes_.read(rows);
    std::vector<uint8_t> codes(rows.size() * columns_);
    for (size_t i = 0; i < rows.size(); ++i) {
      const auto* line = reinterpret_cast<const uint8_t*>(stored.line(i));
      const std::span out(&codes[i * columns_], columns_);
      if (scheme_.packing == Scheme::Packing::kAwq) {
        read_slot(stored.line(i), rows[i], 0, out);
      } else if (bits_of(scheme_.code) == 4) {
        for (size_t k = 0; k < out.size() / 2; ++k) {
          out[2 * k] = line[k] & 0x0FU;
          out[2 * k + 1] = line[k] >> 4U;
        }
        if (out.size() % 2 == 1) out.back() = line[out.size() / 2] & 0x0FU;
      } else {
        const uint8_t flip = codes_.tensor.type == "I8" ? kSignBit : 0;
        for (size_t k = 0; k < out.size(); ++k) out[k] = line[k] ^ flip;
      }
      if (scheme_.code != Code::kE4m3) continue;
      uint8_t largest = 0;
      for (const uint8_t code : out) largest = std::max<uint8_t>(largest, code & 0x7FU);
      if (largest == kFloat8Nan) {
        codes_.tensor.reject(fmt::format("is not finite: it holds NaN in row {}", rows[i]));
      }
    }
    return codes;
  }

  std::vector<uint8_t> read_zeros(Rows rows, const Matrix& scales) const {
    const size_t groups = scales.columns();
    const uint8_t middle = middle_of(scheme_.code);
    // Packers subtract the ones from the whole word, so a zero point of 0 borrows from the next.
    const uint32_t ones = scheme_.code == Code::kUint4 ? 0x1111'1111U : 0x0101'0101U;
    const ChannelTable::Selection stored = zeros_->read(rows);
    std::vector<uint8_t> zeros(rows.size() * groups);
    for (size_t i = 0; i < rows.size(); ++i) {
      const std::span out(&zeros[i * groups], groups);
      if (zeros_->tensor.type == "I8") {
        std::transform(stored.line(i), stored.line(i) + groups, out.begin(), [&](std::byte byte) {
          const auto zero = std::to_integer<int8_t>(byte);
          if (zero < -middle || zero >= middle) {
            zeros_->tensor.reject(fmt::format("gives row {} a zero point of {}, outside {} to {}",
                                              rows[i], int{zero}, -middle, middle - 1));
          }
          return static_cast<uint8_t>(zero + middle);
        });
      } else {
        read_slot(stored.line(i), rows[i], scheme_.zeros_less_one ? ones : 0, out);
      }
      if (scheme_.zeros_less_one && !scheme_.symmetric)
        check_not_overwritten(stored.line(i), groups);
      for (size_t g = 0; scheme_.symmetric && g < groups; ++g) {
        if (out[g] == middle || scales.row(i)[g] == 0) continue;
        zeros_->tensor.reject(fmt::format(
            "gives row {} a zero point of {}, and a symmetric scheme's is {}; the config is wrong "
            "about the symmetry, or about the version of the format",
            rows[i], out[g], middle));
      }
    }
    return zeros;
  }

  // An early packer wrote a zero point of 0 as -1, with its sign spread over all the higher slots.
  // Borrowing gives three such slots only for zero points of 0, 1 and 1 side by side.
  void check_not_overwritten(const std::byte* words, size_t count) const {
    const uint32_t top = ~0U << (32 - 3 * bits_of(scheme_.code));
    for (size_t i = 0; i < count; ++i) {
      uint32_t word = 0;
      std::memcpy(&word, words + i * sizeof word, sizeof word);
      if ((word & top) != top) continue;
      zeros_->tensor.reject(fmt::format(
          "holds {:#x}: the packer overwrote the zero points after one of 0, and they are lost",
          word));
    }
  }

  // One channel's slot of each word, after adding `addend` to the word.
  void read_slot(const std::byte* words, size_t channel, uint32_t addend,
                 std::span<uint8_t> out) const {
    const size_t bits = bits_of(scheme_.code);
    const size_t slots = slots_of(scheme_.code);
    size_t slot = channel % slots;
    // AWQ stores a word's even channels first.
    if (scheme_.packing == Scheme::Packing::kAwq) slot = slot / 2 + slot % 2 * (slots / 2);
    const auto shift = static_cast<uint32_t>(slot * bits);
    const uint32_t mask = (1U << bits) - 1;
    for (size_t i = 0; i < out.size(); ++i) {
      uint32_t word = 0;
      std::memcpy(&word, words + i * sizeof word, sizeof word);
      out[i] = static_cast<uint8_t>(((word + addend) >> shift) & mask);
    }
  }

  Scheme scheme_;
  size_t columns_;
  Quantization format_;
  ChannelTable codes_;
  StoredScales scales_;
  std::optional<ChannelTable> zeros_;
};

}  // namespace

const StoredTensor* find_codes(const Ledger& ledger, const std::string& module) {
  for (const char* suffix : {".weight_packed", ".qweight", ".weight"}) {
    if (const StoredTensor* tensor = ledger.find(module + suffix)) return tensor;
  }
  return nullptr;
}

Quantization format_of(const Scheme& scheme, const Module& module) {
  const bool two_levels = scheme.scales == Scheme::Scales::kOverGlobal ||
                          scheme.scales == Scheme::Scales::kTimesSecondary;
  Quantization format{.code = scheme.code,
                      .group = std::min(scheme.group.value_or(module.columns), module.columns),
                      .scale_type = two_levels ? DType::kE4m3 : DType::kBf16,
                      .has_zeros = !scheme.symmetric,
                      .has_factors = two_levels};
  if (scheme.code == Code::kE4m3 && format.group < module.columns && format.group % 2 == 1) {
    fail("{}: FP8 blocks must have an even number of columns, not {}", module.name, format.group);
  }
  return format;
}

Weight take_quantized(Ledger& ledger, const Module& module, const Scheme& scheme) {
  const auto matrix = std::make_shared<const StoredMatrix>(ledger, module, scheme);
  return {module.name + ".weight", matrix->format(), module.rows, module.columns,
          std::bind_front(&StoredMatrix::read, matrix)};
}

}  // namespace isoline::checkpoint
