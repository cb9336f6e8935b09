#include "backends/interface/quant_blocks.h"

#include <algorithm>

#include "checkpoint/rotation.h"

namespace isoline::backends {

size_t residual_terms(const checkpoint::Quantization& format, size_t asked, bool is_lm_head) {
  // Limiting pairs takes a whole bit from a later term, so 16 bits then need a third one.
  if (asked > 1) return limits_pairs(format.code) ? kMaxResidualTerms : asked;
  // Q8_0's weights are so exact that limiting pairs shows in the logits. lm_head's inputs cause a
  // quarter of that divergence, and a second term there costs a prefill nothing.
  const bool is_q8_0 = format.code == checkpoint::Code::kUint8 && format.group == kMaxQuantBlock &&
                       !format.has_factors && !format.has_zeros;
  return is_lm_head && is_q8_0 ? 2 : 1;
}

bool has_kernels(const checkpoint::Quantization& format) {
  using enum checkpoint::Code;
  const checkpoint::Code code = format.code;
  if (format.is_rotated) {
    const checkpoint::Quantization own = checkpoint::rotated_format(code);
    return (code == kUint8 ? format.group % own.group == 0
                           : code == kUint4 && format.group == own.group) &&
           format.groups_per_scale == own.groups_per_scale && format.scale_type == own.scale_type &&
           !format.has_zeros && !format.has_offsets && !format.has_factors && !format.reordering;
  }
  if (code == kUint8 || code == kE2m1 || code == kE4m3 || (code == kUint4 && !format.has_offsets))
    return !format.has_offsets && !format.has_sub_scales();
  const size_t length = quant_block_length(code);
  return format.scale_type == DType::kF16 && format.group <= length && !format.has_zeros &&
         !format.has_factors && (!format.has_offsets || (code != kUint6 && code != kIq4)) &&
         (!format.has_sub_scales() || format.groups_per_scale * length == checkpoint::kSuperBlock);
}

QuantBlocks::QuantBlocks(const checkpoint::Quantization& format, size_t columns)
    : length(quant_block_length(format.code)),
      per_group(ceil_div(format.group, length)),
      limits_pair_sums(limits_pairs(format.code)),
      places(columns),
      rotated_places(format.is_rotated ? checkpoint::rotated_columns(columns) : 0),
      factors(format.column_factors) {
  const bool has_large_groups = per_group >= kBlocksPerStoredScale &&
                                (per_group % kBlocksPerStoredScale == 0 || format.group >= columns);
  if (format.code == checkpoint::Code::kUint4 && has_large_groups)
    per_scale = kBlocksPerStoredScale;
  if (format.is_rotated) per_scale = kMaxBlocksPerScale;
  if (!format.reordering && format.group % length == 0 && columns % length == 0) return;
  order.assign(format.groups(columns) * per_group * length, kPadding);
  std::vector<size_t> filled(format.groups(columns));
  size_t end = 0;
  for (size_t column = 0; column < columns; ++column) {
    const size_t group = format.group_of(column);
    const size_t place = group * per_group * length + filled[group]++;
    order[place] = static_cast<uint32_t>(column);
    end = std::max(end, place + 1);
  }
  places = round_up(end, length);
  order.resize(places);
}

}  // namespace isoline::backends
