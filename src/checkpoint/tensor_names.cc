#include "checkpoint/tensor_names.h"

#include <array>

#include "base/strings.h"

namespace isoline::checkpoint {

std::string modern_name(std::string_view stored) {
  using Renaming = std::pair<std::string_view, std::string_view>;
  static constexpr std::array<Renaming, 8> kPrefixes{{
      {"language_model.model.blocks.", "model.language_model.layers."},  // Kimi K2.5, saved again.
      {"language_model.model.", "model.language_model."},
      {"language_model.lm_head.", "lm_head."},
      {"vision_tower.", "model.vision_tower."},
      {"multi_modal_projector.", "model.multi_modal_projector."},
      // An adapter has the names that Gemma 4's patch embedder has in memory, and not in its files.
      {"model.embed_vision.multimodal_embedder.", "model.embed_vision."},
      {"model.embed_vision.patch_", "model.vision_embedder.patch_"},
      {"model.embed_vision.pos_", "model.vision_embedder.pos_"},
  }};
  static constexpr std::array<Renaming, 4> kInMixtralsExperts{{
      {".w1.", ".gate_proj."},
      {".w3.", ".up_proj."},
      {".w2.", ".down_proj."},
      {".block_sparse_moe.", ".mlp."},
  }};
  std::string name = std::string(stored) + '.';
  for (const auto& [old, modern] : kPrefixes) {
    if (name.starts_with(old)) name.replace(0, old.size(), modern);
  }
  name = replace_all(name, ".vision_tower.vision_model.", ".vision_tower.");
  for (const auto& [old, modern] : kInMixtralsExperts) {
    if (has_dotted_part(stored, "block_sparse_moe")) name = replace_all(name, old, modern);
  }
  name.pop_back();
  return name;
}

}  // namespace isoline::checkpoint
