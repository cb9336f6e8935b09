#include "loading/model/backend_options.h"

namespace isoline::loading {

backends::BackendOptions language_options(const ModelSource& source, const Options& options,
                                          const backends::Capacity& capacity, size_t max_length) {
  return {.dtype = source.dtype,
          .capacity = capacity,
          .cache = options.kv_cache_dtype,
          .activation_bits = options.activation_bits,
          .adapter_rank = options.lora.enabled ? options.lora.max_rank : 0,
          .host_expert_layers = options.cpu_moe_layers,
          .max_sequences = options.max_num_seqs,
          .max_length = max_length,
          .max_prefill = options.max_prompt_length.value_or(SIZE_MAX)};
}

backends::BackendOptions encoder_options(const ModelSource& source, const Options& options,
                                         const backends::Capacity& capacity) {
  backends::BackendOptions result = language_options(source, options, capacity, capacity.tokens);
  result.is_encoder = true;
  // An encoder's keys and values last only for a layer, so 8 bits save nothing.
  result.cache.reset();
  return result;
}

backends::BackendOptions draft_options(const DraftSource& draft, backends::Capacity capacity) {
  capacity.blocks =
      ceil_div(capacity.blocks * draft.graph.cache_groups.size(), capacity.cache_groups.size());
  capacity.cache_groups = draft.graph.cache_groups;
  capacity.state_blocks = 0;
  return {.dtype = draft.dtype,
          .capacity = capacity,
          .is_draft = true,
          .max_length = draft.max_positions};
}

// The default device decides, so that the files do not depend on the machine.
std::optional<DType> rounding_of(const ModelSource& source) {
  return backends::make_device({})->rounding({source.dtype}).weights;
}

}  // namespace isoline::loading
