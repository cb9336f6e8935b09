#include "gguf/vision.h"

#include <cstring>

#include "base/log.h"
#include "base/strings.h"
#include "gguf/weight_names.h"

namespace isoline::gguf {
namespace {

using checkpoint::Weight;

void require_plain(const Tensor& tensor) {
  if (tensor.type().format) tensor.reject("must not be quantized");
}

// A small tensor whose element i is element source(i) of `parts` laid end to end.
Weight rearranged(const std::string& name, const std::vector<Tensor>& parts, size_t rows,
                  const std::function<size_t(size_t)>& source) {
  const size_t each = parts.front().rows() * parts.front().columns();
  for (const Tensor& part : parts) {
    require_plain(part);
    if (part.rows() * part.columns() != each || each % rows != 0 ||
        &part.type() != &parts.front().type())
      part.reject("does not fit the tower's sizes");
  }
  const DType dtype = parts.front().type().dtype;
  const auto all = std::make_shared<Lazy<std::vector<std::byte>>>([=] {
    std::vector<std::byte> joined;
    std::vector<std::byte> bytes;
    for (const Tensor& part : parts) {
      part.weight(name).read_rows(0, part.rows(), dtype, bytes);
      joined.insert(joined.end(), bytes.begin(), bytes.end());
    }
    return joined;
  });
  const auto read = [=, size = size_of(dtype)](size_t first, std::span<std::byte> out) {
    const std::vector<std::byte>& stored = all->get();
    for (size_t i = 0; i < out.size() / size; ++i)
      std::memcpy(&out[i * size], &stored[source(first + i) * size], size);
  };
  return {name, dtype, rows, parts.size() * each / rows, read};
}

class Tower {
 public:
  Tower(const JsonFields& language_metadata, const Header& mmproj)
      : file(mmproj, "clip.vision."),
        hidden(file.size("embedding_length")),
        patch(file.size("patch_size")),
        side(file.size("image_size") / patch),
        tokens_(language_metadata.list<std::string>("tokenizer.ggml.tokens")) {
    config["hidden_size"] = hidden;
    config["patch_size"] = patch;
    file.copy("feed_forward_length", config, "intermediate_size");
    file.copy("image_mean", processor, "image_mean");
    file.copy("image_std", processor, "image_std");
    file.ignore({"projection_dim", "projector_type"});
    names.layer_start = "v.blk.";
  }

  Tensor take(const std::string& name) {
    Tensor tensor = file.tensor(name);
    file.take(name);
    return tensor;
  }
  void add(const Weight& weight) { file.catalog.weights.emplace(weight.name(), weight); }

  // A token that the vocabulary lacks gets no id, and the model then says so and serves only text.
  void name_token(const char* key, std::string_view text) {
    const auto found = std::ranges::find(tokens_, text);
    if (found != tokens_.end()) outer[key] = static_cast<size_t>(found - tokens_.begin());
  }

  Import file;
  size_t hidden;
  size_t patch;
  size_t side;  // In patches.
  Json outer = Json::object();
  Json config = Json::object();
  Json processor = Json::object();
  Json video_processor;
  WeightNames names;

 private:
  std::vector<std::string> tokens_;
};

void read_qwen(Tower& tower) {
  Import& file = tower.file;
  const std::string prefix = "model.visual.";
  tower.config["num_position_embeddings"] = tower.side * tower.side;
  file.copy("block_count", tower.config, "depth");
  file.copy("attention.head_count", tower.config, "num_heads");
  file.copy("spatial_merge_size", tower.config, "spatial_merge_size");
  // The converter writes the language model's epsilon here, and the tower's is fixed.
  file.ignore({"attention.layer_norm_epsilon"});
  tower.name_token("vision_start_token_id", "<|vision_start|>");
  tower.name_token("vision_end_token_id", "<|vision_end|>");
  tower.name_token("image_token_id", "<|image_pad|>");
  tower.name_token("video_token_id", "<|video_pad|>");
  // The file has no limits on pixels. These are the publisher's.
  tower.video_processor = tower.processor;
  tower.processor["size"] = {{"shortest_edge", 65'536U}, {"longest_edge", 16'777'216U}};
  tower.video_processor["size"] = {{"shortest_edge", 4096U}, {"longest_edge", 25'165'824U}};

  Names& outside = tower.names.outside_layers;
  outside = {{"v.position_embd", prefix + "pos_embed"},
             {"v.patch_embd", prefix + "patch_embed.proj"},
             {"v.post_ln", prefix + "merger.norm"},
             {"mm.0", prefix + "merger.linear_fc1"},
             {"mm.2", prefix + "merger.linear_fc2"}};
  Json& taps = tower.config["deepstack_visual_indexes"] = Json::array();
  for (size_t block = 0; const bool is_tapped : file.list<bool>("is_deepstack_layers")) {
    for (const auto& [from, to] :
         {std::pair("norm", "norm"), {"fc1", "linear_fc1"}, {"fc2", "linear_fc2"}}) {
      if (!is_tapped) break;
      outside[fmt::format("v.deepstack.{}.{}", block, from)] =
          fmt::format("{}deepstack_merger_list.{}.{}", prefix, taps.size(), to);
    }
    if (is_tapped) taps.push_back(block);
    ++block;
  }
  tower.names.layers = prefix + "blocks.";
  tower.names.set({{"ln1", "norm1"},
                   {"ln2", "norm2"},
                   {"attn_qkv", "attn.qkv"},
                   {"attn_out", "attn.proj"},
                   {"ffn_up", "mlp.linear_fc1"},
                   {"ffn_down", "mlp.linear_fc2"}});

  // Each of the two frames has a tensor, and transformers alternates them by colour.
  const std::vector frames{tower.take("v.patch_embd.weight"), tower.take("v.patch_embd.weight.1")};
  const size_t area = tower.patch * tower.patch;
  const size_t each = frames[0].rows() * frames[0].columns();
  if (each % area != 0) frames[0].reject("does not fit the patches");
  tower.add(rearranged(prefix + "patch_embed.proj.weight", frames, tower.hidden, [=](size_t i) {
    return i / area % 2 * each + i / area / 2 * area + i % area;
  }));
}

void read_siglip(Tower& tower, const std::string& prefix) {
  Import& file = tower.file;
  file.copy("image_size", tower.config, "image_size");
  file.copy("block_count", tower.config, "num_hidden_layers");
  file.copy("attention.head_count", tower.config, "num_attention_heads");
  file.copy("attention.layer_norm_epsilon", tower.config, "layer_norm_eps");
  tower.names.outside_layers = {{"v.position_embd", prefix + "embeddings.position_embedding"},
                                {"v.patch_embd", prefix + "embeddings.patch_embedding"},
                                {"v.post_ln", prefix + "post_layernorm"}};
  // Older converters have the MLP's two names the wrong way round.
  const bool is_swapped = file.tensor("v.blk.0.ffn_down.weight").rows() != tower.hidden;
  tower.names.layers = prefix + "encoder.layers.";
  tower.names.set({{"ln1", "layer_norm1"},
                   {"ln2", "layer_norm2"},
                   {"attn_q", "self_attn.q_proj"},
                   {"attn_k", "self_attn.k_proj"},
                   {"attn_v", "self_attn.v_proj"},
                   {"attn_out", "self_attn.out_proj"},
                   {"ffn_up", is_swapped ? "mlp.fc2" : "mlp.fc1"},
                   {"ffn_down", is_swapped ? "mlp.fc1" : "mlp.fc2"}});
  tower.add(rearranged(prefix + "embeddings.patch_embedding.weight",
                       {tower.take("v.patch_embd.weight")}, tower.hidden, std::identity()));
}

void read_gemma3_tower(Tower& tower) {
  read_siglip(tower, "model.vision_tower.");
  const size_t side = tower.side / tower.file.size("projector.scale_factor", 4);
  tower.outer["mm_tokens_per_image"] = side * side;
  tower.name_token("boi_token_id", "<start_of_image>");
  tower.name_token("eoi_token_id", "<end_of_image>");
  tower.name_token("image_token_id", "<image_soft_token>");
  const std::string prefix = "model.multi_modal_projector.";
  tower.add(lowered_gains(tower.take("mm.soft_emb_norm.weight"))
                .weight(prefix + "mm_soft_emb_norm.weight"));
  const Tensor projection = tower.take("mm.input_projection.weight");
  const size_t inputs = projection.rows();
  const size_t outputs = projection.columns();
  tower.add(rearranged(prefix + "mm_input_projection_weight", {projection}, outputs,
                       [=](size_t i) { return i % inputs * outputs + i / inputs; }));
}

// Where a patch has each pixel's colours together, the file has a plane for each colour.
size_t planar_index(size_t index, size_t pixels) {
  const size_t within = index % (3 * pixels);
  return index - within + within % 3 * pixels + within / 3;
}

// Returns the table of positions: that of the columns, and then that of the rows.
Tensor read_gemma4_embedder(Tower& tower) {
  Import& file = tower.file;
  std::erase_if(file.tensors, [](const auto& entry) {  // Audio is not served.
    return entry.first.starts_with("a.") || entry.first.starts_with("mm.a.");
  });
  tower.config["pooling_kernel_size"] = file.size("projector.scale_factor", 3);
  file.copy("attention.layer_norm_epsilon", tower.config, "rms_norm_eps");
  file.copy("block_count", tower.config, "num_hidden_layers");
  file.copy("attention.head_count", tower.config, "num_attention_heads");
  file.ignore({"attention.head_count_kv"});
  tower.name_token("boi_token_id", "<|image>");
  tower.name_token("eoi_token_id", "<image|>");
  tower.name_token("image_token_id", "<|image|>");
  tower.names.outside_layers["mm.input_projection"] = "model.embed_vision.embedding_projection";
  return tower.take("v.position_embd.weight");
}

void read_gemma4_tower(Tower& tower) {
  Import& file = tower.file;
  const std::string prefix = "model.vision_tower.";
  const Tensor positions = read_gemma4_embedder(tower);
  tower.add(rearranged(prefix + "patch_embedder.position_embedding_table", {positions}, 2,
                       std::identity()));
  const Tensor patches = tower.take("v.patch_embd.weight");
  const size_t pixels = tower.patch * tower.patch;
  if (patches.rows() * patches.columns() % (3 * pixels) != 0)
    patches.reject("does not fit the patches");
  tower.add(rearranged(prefix + "patch_embedder.input_proj.weight", {patches}, tower.hidden,
                       [=](size_t i) { return planar_index(i, pixels); }));

  const size_t head_size = file.tensor("v.blk.0.attn_q_norm.weight").columns();
  tower.config.update(
      {{"position_embedding_size", positions.rows() / 2},
       {"head_dim", head_size},
       {"num_key_value_heads", file.tensor("v.blk.0.attn_k.weight").rows() / head_size},
       {"use_clipped_linears", file.has_tensor("v.blk.0.attn_q.input_max")},
       {"standardize", file.has_tensor("v.std_bias")}});
  tower.names.outside_layers.insert(
      {{"v.std_bias", prefix + "std_bias"}, {"v.std_scale", prefix + "std_scale"}});
  tower.names.layers = prefix + "encoder.layers.";
  tower.names.set({{"ln1", "input_layernorm"},
                   {"attn_q_norm", "self_attn.q_norm"},
                   {"attn_k_norm", "self_attn.k_norm"},
                   {"attn_post_norm", "post_attention_layernorm"},
                   {"ln2", "pre_feedforward_layernorm"},
                   {"ffn_post_norm", "post_feedforward_layernorm"}});
  for (const auto& [stored, module] : Names{{"attn_q", "self_attn.q_proj"},
                                            {"attn_k", "self_attn.k_proj"},
                                            {"attn_v", "self_attn.v_proj"},
                                            {"attn_out", "self_attn.o_proj"},
                                            {"ffn_gate", "mlp.gate_proj"},
                                            {"ffn_up", "mlp.up_proj"},
                                            {"ffn_down", "mlp.down_proj"}}) {
    tower.names.set({{stored, module}, {stored + ".weight", module + ".linear.weight"}});
  }
}

void read_gemma4_patch_embedder(Tower& tower) {
  Import& file = tower.file;
  const std::string prefix = "model.vision_embedder.";
  const Tensor positions = read_gemma4_embedder(tower);
  const size_t places = positions.rows() / 2;
  const size_t width = positions.columns();
  if (places == 0) positions.reject("must have columns' and rows' positions");
  tower.add(rearranged(prefix + "pos_embedding", {positions}, places, [=](size_t i) {
    return (i / width % 2 * places + i / width / 2) * width + i % width;
  }));
  tower.config.update({{"mm_posemb_size", places},
                       {"mm_embed_dim", tower.hidden},
                       {"output_proj_dims", tower.hidden}});

  const Tensor patches = tower.take("v.patch_embd.weight");
  constexpr size_t kMaxValues = size_t{1} << 20U;
  if (patches.columns() % 3 != 0 || patches.columns() > kMaxValues)
    patches.reject("does not fit the patches");
  Order order(patches.columns());
  for (size_t i = 0; i < order.size(); ++i) order[i] = planar_index(i, order.size() / 3);
  file.add("v.patch_embd.weight", patches.with_columns(order));
  for (const char* name : {"v.patch_norm.1.weight", "v.patch_norm.1.bias"})
    file.add(name, tower.take(name).select(order));
  tower.names.outside_layers.insert({{"v.patch_embd", prefix + "patch_dense"},
                                     {"v.patch_norm.1", prefix + "patch_ln1"},
                                     {"v.patch_norm.2", prefix + "patch_ln2"},
                                     {"v.patch_norm.3", prefix + "pos_norm"}});
}

void read_idefics3(Tower& tower) {
  read_siglip(tower, "model.vision_model.");
  tower.file.copy("projector.scale_factor", tower.outer, "scale_factor");
  const size_t edge = tower.file.size("preproc_image_size", tower.side * tower.patch);
  tower.processor["size"] = {{"longest_edge", edge}};
  tower.name_token("image_token_id", "<image>");
  tower.names.outside_layers["mm.model.fc"] = "model.connector.modality_projection.proj";
}

struct Pairing {
  std::string_view language;  // The model_type without a tower,
  const char* wrapper;        // and with.
  std::string_view projector;
  void (*read)(Tower&);
};

constexpr std::array kPairings{
    Pairing{"qwen3_vl", "qwen3_vl", "qwen3vl_merger", read_qwen},
    Pairing{"qwen3_vl_moe", "qwen3_vl_moe", "qwen3vl_merger", read_qwen},
    Pairing{"qwen3_5_text", "qwen3_5", "qwen3vl_merger", read_qwen},
    Pairing{"qwen3_5_moe_text", "qwen3_5_moe", "qwen3vl_merger", read_qwen},
    Pairing{"qwen4_exp_text", "qwen4_exp", "qwen3vl_merger", read_qwen},
    Pairing{"gemma3_text", "gemma3", "gemma3", read_gemma3_tower},
    Pairing{"gemma4_text", "gemma4", "gemma4v", read_gemma4_tower},
    Pairing{"gemma4_text", "gemma4_unified", "gemma4uv", read_gemma4_patch_embedder},
    Pairing{"llama", "idefics3", "idefics3", read_idefics3}};

}  // namespace

std::optional<Json> add_vision(Import& language, const JsonFields& language_metadata,
                               const Header& mmproj) {
  const std::string type = language.config["model_type"];
  const JsonFields& metadata = mmproj.metadata;
  const auto projector = metadata.get("clip.projector_type",
                                      metadata.get<std::string>("clip.vision.projector_type", ""));
  const auto* pairing = std::ranges::find_if(kPairings, [&](const Pairing& each) {
    return each.language == type && each.projector == projector;
  });
  if (pairing == kPairings.end() ||
      language.config["hidden_size"] != metadata.get<size_t>("clip.vision.projection_dim", 0)) {
    log::warning("the mmproj file's tower, '{}', is not read for this model; serving text only",
                 projector);
    return std::nullopt;
  }
  Tower tower(language_metadata, mmproj);
  pairing->read(tower);
  tower.file.check_keys();
  name_weights(tower.file, tower.names);

  for (auto& [name, weight] : std::exchange(language.catalog.weights, {})) {
    const bool moves = pairing->read == read_idefics3 && name.starts_with("model.");
    const std::string own = moves ? replace_all(name, "model.", "model.text_model.") : name;
    language.catalog.weights.emplace(own, weight.renamed(own));
  }
  language.catalog.weights.merge(tower.file.catalog.weights);
  tower.outer.update({{"model_type", pairing->wrapper},
                      {"text_config", std::move(language.config)},
                      {"vision_config", tower.config}});
  language.config = tower.outer;
  return Json{{"image_processor", tower.processor}, {"video_processor", tower.video_processor}};
}

}  // namespace isoline::gguf
