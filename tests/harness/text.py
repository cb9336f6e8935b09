"""Servers that are there only for their tokenizer and chat template."""

import json
import re
from pathlib import Path

import transformers

from harness.checkpoints import SHAPE, tiny_tokenizer
from harness.program import Server
from harness.scripted import published_template
from harness.tools import parsing

FLAGS = ("--load-format", "dummy", "--threads", 1)
HELLO = [{"role": "user", "content": "Hello"}]


def write_files(folder, files):
    """Adds a config.json to `files`, which maps names to text or to values to save as JSON."""
    config = {**SHAPE, "model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    for name, content in {"config.json": config, **files}.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return folder


def serve_files(folder, files, *flags):
    return Server(write_files(folder, files), *FLAGS, *flags)


def serve_tokenizer(folder, tokenizer):
    return serve_files(folder, {"tokenizer.json": tokenizer.to_str()})


def encode(server, text, **fields):
    return server.call("/tokenize", prompt=text, **fields)["tokens"]


def decode(server, tokens):
    return server.call("/detokenize", tokens=tokens)["prompt"]


class Chat:
    """The server and transformers, each reading the same files. The tokenizer loses no byte."""

    def __init__(self, folder, template=None, files=None, config=None, flags=()):
        self._folder = folder
        config = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>", **(config or {})}
        files = {
            "tokenizer.json": tiny_tokenizer().backend_tokenizer.to_str(),
            "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **config},
            **({} if template is None else {"chat_template.jinja": template}),
            **(files or {}),
        }
        self.server = serve_files(folder, files, *flags)

    def __enter__(self):
        self.reference = transformers.PreTrainedTokenizerFast.from_pretrained(self._folder)
        self.server.__enter__()
        return self

    def __exit__(self, *exception):
        self.server.__exit__(*exception)

    def ours(self, messages=HELLO, variables=None, **fields):
        body = {"messages": messages, "chat_template_kwargs": variables, **fields}
        tokens = self.server.call("/tokenize", **body)["tokens"]
        return self.reference.backend_tokenizer.decode(tokens, skip_special_tokens=False)

    def theirs(self, messages=HELLO, variables=None, **fields):
        options = {"add_generation_prompt": True, **fields, **(variables or {})}
        return self.reference.apply_chat_template(messages, tokenize=False, **options)

    def check(self, *arguments, **fields):
        """Returns the prompt, once both agree on it."""
        ours, theirs = self.ours(*arguments, **fields), self.theirs(*arguments, **fields)
        assert ours == theirs, f"\nours:   {ours!r}\ntheirs: {theirs!r}"
        return ours

    def last_prompt(self):
        """Of any route, given --enable-log-requests."""
        line = re.findall(r"request .* prompt tokens: (.*)", self.server.log)[-1]
        return line.replace(r"\x0a", "\n")

    def refusal(self, messages=HELLO, variables=None, **fields):
        """The message of the 400 that the server must answer with."""
        body = {"messages": messages, "chat_template_kwargs": variables, **fields}
        response = self.server.post("/tokenize", body)
        assert response.status_code == 400, response.text
        return response.json()["error"]["message"]


def observed_chat(folder):
    """Under Qwen3.5's template, with room for tools, and with `last_prompt`."""
    config = {**SHAPE, "model_type": "llama", "max_position_embeddings": 4096}
    flags = ("--enable-log-requests", *parsing("qwen3_coder"))
    return Chat(folder, published_template("qwen3_5_think"), {"config.json": config}, flags=flags)


def one_of(templates):
    """One template that renders the one of `templates` that the variable `case` names."""
    return "".join(
        f"{{% if case == {name!r} %}}{template}{{% endif %}}"
        for name, template in templates.items()
    )
