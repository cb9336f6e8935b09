#include <algorithm>
#include <bit>

#include "backends/cuda/program.h"

namespace isoline::backends::cuda {
namespace {

// Follows one input of attention back through the rotation and the norm that were fused before it.
HeadsArgs::Part heads_of(const graph::Group& group, graph::ValueId value, size_t heads,
                         Program& program, Launchers& out) {
  HeadsArgs::Part part{.heads = u32(heads)};
  while (const graph::Node* node = group.producer(value)) {
    if (const auto* rope = node->as<graph::Rope>()) {
      part.angles = program.angles(*rope->rotary, out);
      part.frequencies = u32(rope->rotary->frequencies.size());
      part.distance = u32(rope->rotary->distance());
      part.inverse_distance = u32(ceil_div(size_t{1} << 20U, part.distance));
    }
    if (const auto* norm = node->as<graph::Norm>()) {
      part.gains =
          program.constants().constant(norm->weight.columns(), [&] { return norm->gains(); });
      part.norm_node = u32(node->output);
      part.epsilon = norm->epsilon;
    }
    value = node->inputs[0];
  }
  part.x = program.rows_of(value);
  return part;
}

uint32_t kernel_size_for(uint32_t head_size) { return std::max(std::bit_ceil(head_size), 64U); }

bool has_whole_quads(const HeadsArgs& args) {
  return args.head_size % 4 == 0 && args.head_size <= kMaxMmaHeadSize &&
         std::ranges::all_of(args.parts, [](const HeadsArgs::Part& part) {
           return part.frequencies == 0 || (part.frequencies % 4 == 0 && part.distance % 4 == 0);
         });
}

Launcher heads_launcher(const HeadsArgs& args) {
  const size_t heads = size_t{args.parts[0].heads} + args.parts[1].heads + args.parts[2].heads;
  const std::string size =
      has_whole_quads(args) ? std::to_string(kernel_size_for(args.head_size)) : "any";
  return row_launcher("heads_" + size, graph::Axis::kTokens,
                      {1, ceil_div(heads, kHeadsPerBlock), size_t{kHeadsPerBlock} * 16}, args);
}

Launcher attention_launcher(AttentionArgs args, uint32_t tiling, bool uses_mma) {
  const uint32_t size = kernel_size_for(args.head_size);
  const std::string kind = fmt::format("{}_{}", name_of(args.queries.type), size);
  const bool may_prepare_heads = uses_mma && has_whole_quads(args.heads) &&
                                 args.padded_size == size && !is_float8(args.cache.type);
  return [=, prepare = heads_launcher(args.heads)](const Stream& stream,
                                                   const Bucket& bucket) mutable {
    args.step = args.heads.step = bucket.step;
    args.prepares_heads = may_prepare_heads && bucket.only_decodes;
    if (!args.prepares_heads) prepare(stream, bucket);
    args.tile_list = tile_list(tiling, TileKind::kGeneral);
    const size_t tiles = bucket.tiles[args.tile_list];
    const size_t blocks = size_t{args.kv_heads} * size / value_columns_of(size);
    if (!uses_mma) {
      return stream.launch("attention_fma",
                           {size_t{args.kv_heads} * fma_blocks_per_head(args.head_size), tiles,
                            kFmaAttentionThreads, kFmaAttentionSharedBytes},
                           args);
    }
    if (bucket.uses_wgmma) {
      stream.launch("attention_wgmma_" + kind,
                    {blocks, tiles, kWgmmaAttentionThreads, wgmma_attention_shared_bytes(size)},
                    args);
    } else {
      stream.launch("attention_" + kind,
                    {2 * blocks, tiles, kMmaAttentionThreads, mma_attention_shared_bytes(size)},
                    args);
    }
    args.tile_list = tile_list(tiling, TileKind::kDecode);
    stream.launch("attention_decode_" + kind,
                  {args.kv_heads, bucket.tiles[args.tile_list], kMmaAttentionThreads,
                   decode_attention_shared_bytes(size)},
                  args);
  };
}

}  // namespace

void lower_attention(const graph::Group& group, Program& program, Launchers& out) {
  const graph::Node& node = *group.nodes.back();
  const auto& op = std::get<graph::Attention>(node.op);
  const graph::KvCache& cache = program.graph().caches[op.cache];
  if (cache.head_size > kMaxHeadSize || cache.head_size % 2 != 0) {
    refuse(fmt::format("heads of an odd size, or above {}", kMaxHeadSize), node);
  }
  const Precision& precision = program.precision();
  if (precision.rounding.cache == DType::kInt8) refuse("--kv-cache-dtype int8", node);
  const bool uses_mma = precision.uses_mma && cache.head_size <= kMaxMmaHeadSize;
  const uint32_t window = u32(std::min<size_t>(op.window.value_or(SIZE_MAX), INT32_MAX));
  const Tiling tiling{op.heads / cache.heads, uses_mma ? kPrefillTileRows : kFmaAttentionRows};
  const auto by_head = [&](size_t heads, const auto& value_of) {
    return program.constants().constant(heads, [&] {
      std::vector<float> values(heads);
      for (size_t head = 0; head < heads; ++head) values[head] = value_of(head);
      return values;
    });
  };
  const checkpoint::CacheScales scales =
      is_float8(precision.rounding.cache) ? cache.scales : checkpoint::CacheScales();
  const size_t padded = round_up(cache.head_size, kColumnUnit);

  HeadsArgs heads{.head_size = u32(cache.head_size),
                  .padded_size = u32(padded),
                  .queries = program.scratch_rows(program.most_rows(node.output), op.heads * padded,
                                                  precision.operand_format()),
                  .cache = program.cache_layer(op.cache)};
  for (size_t i = 0; i < 3; ++i) {
    heads.parts[i] = heads_of(group, node.inputs[i], i == 0 ? op.heads : cache.heads, program, out);
  }
  heads.parts[0].scales = by_head(op.heads, [&](size_t /*head*/) { return op.scale; });
  heads.parts[1].scales = by_head(cache.heads, [&](size_t head) { return 1 / scales.key(head); });
  heads.parts[2].scales = by_head(cache.heads, [&](size_t head) { return 1 / scales.value(head); });

  const size_t partial_floats = kMaxPartialRows * cache.heads * (padded + kPartialExtraFloats);
  const AttentionArgs args{
      .queries = heads.queries,
      .cache = heads.cache,
      .head_size = heads.head_size,
      .padded_size = heads.padded_size,
      .kv_heads = u32(cache.heads),
      .group = u32(op.heads / cache.heads),
      .inverse_group = ceil_div(size_t{1} << 32U, op.heads / cache.heads),
      .window = window,
      .ahead = op.causal ? 0 : window - 1,
      .sees_whole_images = op.sees_whole_images,
      .sinks = op.sinks
                   ? program.constants().constant(op.heads, [&] { return op.sinks->read_all(); })
                   : nullptr,
      .key_scales = by_head(cache.heads, [&](size_t head) { return scales.key(head); }),
      .value_scales = by_head(cache.heads, [&](size_t head) { return scales.value(head); }),
      .partials = reinterpret_cast<float*>(program.scratch(partial_floats * sizeof(float))),
      .finished_blocks = program.finished_blocks(),
      .out = program.rows_of(node.output),
      .heads = heads};
  out.push_back(attention_launcher(args, program.number_of(tiling, node), uses_mma));
}

void lower_rope(const graph::Node& node, Program& program, Launchers& out) {
  const size_t size = std::get<graph::Rope>(node.op).head_size;
  const size_t heads = program.graph().values[node.output].width / size;
  const graph::Group alone{.nodes = {&node}};
  const HeadsArgs args{.head_size = u32(size),
                       .padded_size = u32(size),
                       .parts{heads_of(alone, node.output, heads, program, out)},
                       .queries = program.rows_of(node.output)};
  out.push_back(heads_launcher(args));
}

}  // namespace isoline::backends::cuda
