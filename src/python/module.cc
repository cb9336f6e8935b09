// isoline._native, on which the package in python/ is built. Its types are in _native.pyi.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "base/json.h"
#include "base/version.h"
#include "cli/command.h"
#include "config/engine_flags.h"
#include "config/parser.h"
#include "library/session.h"
#include "text/detokenizer.h"

namespace isoline::python {
namespace {

namespace nb = nanobind;
using library::Inbox;
using library::Session;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

nb::object text_of(std::string_view bytes) {
  const auto size = static_cast<Py_ssize_t>(bytes.size());
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes along.
  return nb::steal(PyUnicode_DecodeUTF8(bytes.data(), size, "replace"));
}

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  const auto raise = [](PyObject* type, const std::exception& error) {
    PyErr_SetObject(type, text_of(error.what()).ptr());
  };
  try {
    std::rethrow_exception(exception);
  } catch (const InputError& error) {
    raise(PyExc_ValueError, error);
  } catch (const config::UsageError& error) {
    raise(PyExc_ValueError, error);
  } catch (const Error& error) {
    raise(PyExc_RuntimeError, error);
  }
}

// The chosen token first.
nb::list entries_of(const engine::Logprobs& logprobs) {
  nb::list entries;
  const auto add = [&](const engine::Logprob& each) {
    entries.append(nb::make_tuple(each.token, each.logprob, each.rank));
  };
  add(logprobs.chosen);
  std::ranges::for_each(logprobs.top, add);
  return entries;
}

void add_finish(const engine::Finish& finish, nb::dict& letter) {
  using enum engine::Finish::Reason;
  letter["finish"] = finish.reason == kStop ? "stop" : "length";
  if (finish.reason == kError) letter["finish"] = finish.blames_request ? "refused" : "error";
  if (const auto* token = std::get_if<TokenId>(&finish.detail)) letter["detail"] = *token;
  if (const auto* text = std::get_if<std::string>(&finish.detail))
    letter["detail"] = text_of(*text);
}

nb::list take_letters(Inbox& inbox) {
  nb::list letters;
  for (const auto& [tag, choice, update] : inbox.take()) {
    nb::dict letter;
    letter["tag"] = tag;
    letter["choice"] = choice;
    letter["text"] = text_of(update.text);
    letter["cached_tokens"] = update.cached_tokens;
    if (update.token) letter["token"] = *update.token;
    if (update.logprobs) letter["logprobs"] = entries_of(*update.logprobs);
    if (!update.embedding.empty()) letter["embedding"] = update.embedding;
    if (update.finish) add_finish(*update.finish, letter);
    nb::list positions;
    for (const engine::Logprobs& each : update.prompt_logprobs) positions.append(entries_of(each));
    letter["prompt_logprobs"] = positions;
    letters.append(letter);
  }
  return letters;
}

std::string default_params(const Session& session) {
  const loading::SamplingParams& params = session.model().input_processor().default_params();
  Json json = {{"temperature", params.temperature},
               {"top_k", params.top_k},
               {"top_p", params.top_p},
               {"min_p", params.min_p},
               {"repetition_penalty", params.repetition_penalty},
               {"presence_penalty", params.presence_penalty},
               {"frequency_penalty", params.frequency_penalty}};
  if (params.max_tokens) json["max_tokens"] = *params.max_tokens;
  return to_text(json);
}

const text::Tokenizer& tokenizer_of(const Session& session) {
  return session.model().input_processor().tokenizer();
}

void bind_tokenizer(nb::class_<Session>& session) {
  session.def(
      "encode",
      [](const Session& self, const std::string& text, bool add_special) {
        return tokenizer_of(self).encode(text, add_special);
      },
      WithoutGil());
  session.def("decode", [](const Session& self, const std::vector<TokenId>& tokens, bool skip) {
    const size_t size = std::max(tokenizer_of(self).size(), self.model().vocabulary_size());
    loading::check_token_ids(tokens, size, "token_ids");
    return text_of(text::decode(tokenizer_of(self), tokens, skip));
  });
  session.def("render", [](const Session& self, const std::string& body) {
    std::string prompt;
    {
      const nb::gil_scoped_release released;  // It may fetch images.
      prompt = self.render(JsonFields::parse(body, ""));
    }
    return text_of(prompt);
  });
  session.def("token_name", [](const Session& self, TokenId id) {
    return text_of(tokenizer_of(self).name_of(id));
  });
  session.def("find_token", [](const Session& self, std::string_view name) {
    return tokenizer_of(self).find(name);
  });
  session.def("named_tokens",
              [](const Session& self) { return to_text(tokenizer_of(self).named_tokens()); });
  session.def("tokenizer_size", [](const Session& self) { return tokenizer_of(self).size(); });
  session.def("has_tokenizer",
              [](const Session& self) { return self.model().input_processor().has_tokenizer(); });
}

void bind_session(nb::module_& module) {
  nb::class_<Session> session(module, "Session");
  module.def(
      "load",
      [](const std::string& keywords) {
        config::read_log_level();
        config::ServeOptions options;
        config::parse_keywords(options.flags(), parse_json(keywords, "the keywords"));
        return std::make_unique<Session>(std::move(options));
      },
      WithoutGil());
  session.def(
      "submit",
      [](Session& self, const std::string& body, Inbox& inbox, size_t tag) {
        return self.submit(JsonFields::parse(body, ""), inbox.shared_from_this(), tag);
      },
      WithoutGil());
  session.def("provide_adapter", &Session::provide_adapter, WithoutGil());
  session.def("reset_prefix_cache", [](Session& self) { self.engine().reset_prefix_cache(); });
  session.def("metrics", [](Session& self) { return self.service().metrics.text(); });
  session.def("default_params", default_params);
  session.def("normalizes", [](const Session& self) {
    const auto& pooling = self.model().source().pooling;
    return pooling && pooling->normalize;
  });
  session.def("has_prompt", [](const Session& self, const std::string& name) {
    const auto& pooling = self.model().source().pooling;
    return pooling && pooling->prompts.contains(name);
  });
  session.def("classifies", [](const Session& self) {
    const auto& pooling = self.model().source().pooling;
    return pooling && !pooling->labels.empty();
  });
  session.def("activate", [](const Session& self, std::vector<float> logits) {
    return self.model().pooler().activate(std::move(logits));
  });
  bind_tokenizer(session);
}

}  // namespace
}  // namespace isoline::python

NB_MODULE(_native, module) {
  using namespace isoline;
  using namespace isoline::python;
  nb::set_leak_warnings(false);  // A model may well live until the interpreter exits.
  nb::register_exception_translator(translate);
  module.attr("version") = version();
  module.def("run_program", cli::run_program, WithoutGil());

  // C++ owns an inbox, so the engine's thread can let go of one without the interpreter's lock.
  nb::class_<Inbox>(module, "Inbox").def("take", take_letters).def("fileno", &Inbox::descriptor);
  module.def("make_inbox", [] { return std::make_shared<Inbox>(); });
  nb::class_<library::Ticket>(module, "Ticket")
      .def_ro("prompt", &library::Ticket::prompt)
      .def("cancel", [](const library::Ticket& self) { self.cancellation.cancel(); });
  bind_session(module);
}
