// A body for any route. The client has gone by the time that a request is submitted, so the engine
// checks it and drops it, and no model runs.

#include <future>

#include "base/json.h"
#include "fuzz/driver/input.h"
#include "server/dispatcher.h"
#include "text/tokenizer/byte_level.h"

// Takes the place of the real one at link time, so that no body can reach a host or a file. Every
// URL holds a GIF of one pixel.
std::string isoline::media::fetch(const std::string& /*url*/, const FetchRules& /*rules*/,
                                  std::chrono::milliseconds /*timeout*/) {
  using namespace std::string_literals;
  return "GIF89a\1\0\1\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"s;
}

namespace isoline::fuzz {
namespace {

constexpr const char* kConfig = R"({"model_type": "qwen3_vl", "vision_start_token_id": 256,
  "vision_end_token_id": 257, "image_token_id": 258, "video_token_id": 259, "eos_token_id": 260,
  "text_config": {"vocab_size": 272, "hidden_size": 16, "intermediate_size": 16, "head_dim": 16,
    "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 1024},
  "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 1, "intermediate_size": 16,
    "patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}})";

constexpr const char* kTemplate = R"({{ tools | tojson if tools }}{% for m in messages %}
{{ m.role }}: {{ m.reasoning_content }}{{ m.tool_calls | tojson if m.tool_calls }}
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
{{ '<start><image><end>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}
{% endfor %}{{ '<think>' if add_generation_prompt and enable_thinking }})";

std::string tokenizer_of_bytes() {
  Json file = Json::parse(R"({"model": {"merges": []}, "decoder": {"type": "ByteLevel"},
    "pre_tokenizer": {"type": "ByteLevel", "use_regex": false, "add_prefix_space": false}})");
  int id = 0;
  for (; id < 256; ++id)
    file["model"]["vocab"][text::spell_bytes(std::string(1, static_cast<char>(id)))] = id;
  for (const char* name : {"<start>", "<end>", "<image>", "<video>", "<eos>", "<think>"})
    file["added_tokens"].push_back({{"id", id++}, {"content", name}, {"special", true}});
  return to_text(file);
}

class Model {
 public:
  explicit Model(bool pooling) : engine_(options(test::TemporaryFolder(), pooling)) {
    for (const char* parser : {"hermes", "qwen3_coder", "llama3_json", "pythonic"}) {
      const bool is_first = apis_.empty();
      apis_.push_back(server::make_dispatcher(
          engine_, {.model_names = {"m"},
                    .merge_system_messages = !is_first,
                    .reasoning_parser = is_first ? &text::kThinkTags : nullptr,
                    .tool_call_parser = parser}));
    }
  }

  const server::HttpService& api(size_t index) const { return apis_[index % apis_.size()]; }

 private:
  static loading::Options options(const test::TemporaryFolder& folder, bool pooling) {
    folder.write("config.json", kConfig);
    folder.write("preprocessor_config.json", R"({"min_pixels": 16})");
    folder.write("tokenizer.json", tokenizer_of_bytes());
    loading::Options options{.model = folder.path(), .chat_template = kTemplate};
    options.dummy_weights = true;
    options.threads = 1;
    options.self_check = verify::Depth::kOff;
    options.kv_cache_memory_bytes = size_t{1} << 20U;
    options.pooling = pooling;
    options.media.max_videos = 0;
    return options;
  }

  engine::EngineGroup engine_;
  std::vector<server::HttpService> apis_;
};

using Answer = std::pair<int, std::string>;

// Gives its answer once the server has let go of it.
class GoneClient final : public api::Responder {
 public:
  ~GoneClient() override { promise_.set_value(std::move(answer_)); }
  std::future<Answer> answer() { return promise_.get_future(); }

  void add_header(std::string /*name*/, std::string /*value*/) override {}
  void send_as(std::string /*type*/, int status, std::string body) override {
    answer_ = {status, std::move(body)};
  }
  void open_events(std::function<void()> /*on_silence*/) override {}
  void send_named_event(std::string /*name*/, std::string /*data*/) override {}
  void end_events() override {}
  void on_interruption(std::function<void(bool)> callback) override { callback(false); }
  void post(std::function<void()> /*task*/) override {}

 private:
  Answer answer_{200, "{}"};
  std::promise<Answer> promise_;
};

}  // namespace

void run(const Input& input) {
  // Never destroyed, since their threads would outlive what the layers keep in statics.
  static const auto* const kGenerator = new Model(false);
  static const auto* const kEmbedder = new Model(true);
  for (const auto& [path, body] : input.sections) {
    if (!path.starts_with('/')) continue;
    const bool pools =
        path == "/v1/embeddings" || path == "/score" || path == "/rerank" || path == "/pooling";
    const Model& model = pools ? *kEmbedder : *kGenerator;
    auto client = std::make_shared<GoneClient>();
    std::future<Answer> answer = client->answer();
    model.api(input["variant"].size())
        .handle({"POST", path, body, {{"content-type", "application/json"}}},
                std::exchange(client, nullptr));
    const auto [status, text] = answer.get();
    check(status < 500, "the server blames the request: " + text);
    if (status != 200) fail("{}", text);
  }
}

}  // namespace isoline::fuzz
