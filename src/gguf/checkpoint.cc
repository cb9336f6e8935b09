#include "gguf/checkpoint.h"

#include "base/error.h"
#include "gguf/architectures.h"
#include "gguf/tokenizer.h"
#include "gguf/vision.h"

namespace isoline::gguf {
namespace {

using checkpoint::Contents;

// Each is made when it is asked for, so that an unknown tokenizer stops nobody who names another.
class MadeFiles final : public Files {
 public:
  MadeFiles(const std::filesystem::path& path, const JsonFields& metadata) : Files(path) {
    if (!has_tokenizer(metadata)) return;
    if (has_word_pieces(metadata)) {
      makers_["vocab.txt"] = [metadata] { return vocabulary_file(metadata); };
    } else {
      makers_["tokenizer.json"] = [metadata] { return to_text(tokenizer_file(metadata)); };
    }
    makers_["tokenizer_config.json"] = [metadata] { return to_text(tokenizer_config(metadata)); };
    for (const auto& [key, name] :
         {std::pair("tokenizer.chat_template", "chat_template.jinja"),
          {"tokenizer.chat_template.tool_use", "additional_chat_templates/tool_use.jinja"}}) {
      if (const auto source = metadata.get<std::string>(key))
        makers_[name] = [source] { return *source; };
    }
  }

  void add(const std::string& name, const Json& contents) {
    makers_[name] = [text = to_text(contents)] { return text; };
  }

  bool has(const std::string& name) const override { return makers_.contains(name); }
  std::string read_text(const std::string& name) const override {
    if (!has(name)) fail("{} has nothing in place of {}", location().string(), name);
    return makers_.at(name)();
  }
  std::string read_bytes(const std::string& name) const override { return read_text(name); }

 private:
  std::map<std::string, std::function<std::string()>> makers_;
};

Json generation_config(const JsonFields& metadata) {
  Json config = Json::object();
  if (has_tokenizer(metadata)) config["eos_token_id"] = end_tokens(metadata);
  for (const auto& [key, name] : {std::pair("temp", "temperature"),
                                  {"top_k", "top_k"},
                                  {"top_p", "top_p"},
                                  {"min_p", "min_p"},
                                  {"penalty_repeat", "repetition_penalty"}}) {
    if (const Json* value = metadata.find(std::string("general.sampling.") + key))
      config[name] = *value;
  }
  return config;
}

// As sentence-transformers describes it.
void add_pooling(Import& file, MadeFiles& files) {
  constexpr std::array kModes{"none", "mean", "cls", "lasttoken"};
  const size_t type = file.get<size_t>("pooling_type").value_or(0);
  if (type == 0 || file.config.contains("architectures")) return;  // A classifier needs none.
  if (type >= kModes.size()) file.reject("pooling_type", "is a reranker's, but there is no head");
  const auto module = [](const std::string& name, const char* path) {
    return Json{{"type", "sentence_transformers.models." + name}, {"path", path}};
  };
  files.add("modules.json", Json::array({module("Transformer", ""), module("Pooling", "1_Pooling"),
                                         module("Normalize", "2_Normalize")}));
  files.add("1_Pooling/config.json", {{"pooling_mode", kModes[type]}});
}

// F16, unless the matrices have BF16 and no F16, or only F32. Routers and vectors are F32 in every
// file, so they have no say.
DType working_type(const checkpoint::StoredTensors& tensors) {
  std::set<std::string> types;
  for (const auto& [name, tensor] : tensors) types.insert(tensor.type);
  if (types.contains("BF16") && !types.contains("F16")) return DType::kBf16;
  return types == std::set<std::string>{"F32"} ? DType::kF32 : DType::kF16;
}

class GgufCheckpoint final : public checkpoint::Checkpoint {
 public:
  GgufCheckpoint(const checkpoint::Folder& folder, const Header& header, Contents contents)
      : tensors_(header.tensors),
        dtype_(working_type(tensors_)),
        files_(*folder.gguf, header.metadata) {
    Import file(header, header.metadata.require<std::string>("general.architecture") + '.');
    import_language_model(file, header.metadata);
    add_pooling(file, files_);
    if (folder.mmproj) {
      Header mmproj = read_header(folder, *folder.mmproj, contents);
      if (const auto processor = add_vision(file, header.metadata, mmproj)) {
        files_.add("processor_config.json", *processor);
        tensors_.merge(mmproj.tensors);
      }
    }
    file.config["dtype"] = name_of(dtype_);
    files_.add("config.json", file.config);
    files_.add("generation_config.json", generation_config(header.metadata));
    catalog_ = std::move(file.catalog);
  }

  const Files& files() const override { return files_; }
  checkpoint::WeightStore weights(const JsonFields& /*config*/,
                                  const checkpoint::QuantConfig& /*quant_config*/) const override {
    return checkpoint::WeightStore::of(catalog_, files_.location());
  }
  checkpoint::StoredTensors tensors() const override { return tensors_; }
  std::optional<DType> dtype() const override { return dtype_; }

 private:
  checkpoint::StoredTensors tensors_;
  DType dtype_;
  MadeFiles files_;
  checkpoint::Catalog catalog_;
};

}  // namespace

std::shared_ptr<const checkpoint::Checkpoint> open(const checkpoint::Folder& folder,
                                                   Contents contents) {
  return std::make_shared<GgufCheckpoint>(folder, read_header(folder, *folder.gguf, contents),
                                          contents);
}

std::shared_ptr<const Files> open_tokenizer(const checkpoint::Folder& folder) {
  return std::make_shared<MadeFiles>(
      *folder.gguf, read_header(folder, *folder.gguf, Contents::kHeaders).metadata);
}

}  // namespace isoline::gguf
