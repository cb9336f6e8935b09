"""--config: flags in a YAML file."""

import re

import pytest
import yaml

from harness.program import Server, misuse

pytestmark = pytest.mark.sanitize

CONFIG = """\
# As vLLM's documentation writes it.
model: {model}
served-model-name: [first, "second"]
max_model_len: 1k
dtype: float32
tensor-parallel-size: 4
trust-remote-code: true
enable-force-include-usage: false
revision:
allowed-origins:
  - https://app.example
override-generation-config:
  max_new_tokens: 3
  temperature: 0.0
"""


@pytest.fixture
def config(tmp_path):
    def write(text):
        path = tmp_path / "config.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return ["--config", path]

    return write


def cards(server):
    return [(card.id, card.max_model_len) for card in server.client().models.list()]


@pytest.mark.parametrize(
    "save",
    [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")],
    ids=["plain", "notepad"],
)
def test_a_file_sets_texts_lists_switches_and_json(tiny_checkpoint, config, save):
    with Server(None, *config(save(CONFIG.format(model=tiny_checkpoint)))) as server:
        assert cards(server) == [("first", 1000), ("second", 1000)]
        assert "(qwen3, float32)" in server.log
        assert "--trust-remote-code has no effect" in server.log
        body = {"prompt": "a", "ignore_eos": True, "stream": True}
        response = server.post("/v1/completions", body, headers={"Origin": "https://app.example"})
        assert response.headers["Access-Control-Allow-Origin"] == "https://app.example"
        assert (response.text.count('"text"'), response.text.count('"usage"')) == (3, 0)


def test_the_command_line_wins_wherever_the_file_is_named(tiny_checkpoint, config):
    file = config(CONFIG.format(model="./absent"))
    with Server(tiny_checkpoint, "--max-model-len", 9, *file, "--served-model-name", "x") as server:
        assert cards(server) == [("x", 9)]


def test_a_name_that_looks_like_a_number_is_kept_as_written(tiny_checkpoint, config):
    names = ["007", "1e3", "3.10", "12"]
    with Server(tiny_checkpoint, *config(f"served-model-name: [{', '.join(names)}]")) as server:
        assert [name for name, _ in cards(server)] == names


NUMBERS_AND_MERGES = """\
<<: [{max-model-len: 1_024, seed: +1}, {max-model-len: 9, served-model-name: merged}]
gpu-memory-utilization: +0.9
default-chat-template-kwargs: &usual {temperature: 1., top_p: .6, top_k: 7}
override-generation-config:
  top_k: 1_000
  <<: *usual
"""


def test_numbers_and_merge_keys_mean_what_they_do_to_pyyaml(tiny_checkpoint, config):
    expected = yaml.safe_load(NUMBERS_AND_MERGES)
    with Server(tiny_checkpoint, *config(NUMBERS_AND_MERGES)) as server:
        assert cards(server) == [(expected["served-model-name"], expected["max-model-len"])]
        assert server.get("/about").json()["sampling"] == expected["override-generation-config"]


ALIASES = "hf-overrides:\n  a0: &a0 [1, 1]\n" + "".join(
    f"  a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)
)
BAD_FILES = {
    "typo": ("max-modle-len: 4", r"did you mean --max-model-len\?"),
    "bad value": ("max-num-seqs: many", "--max-num-seqs must be a whole number"),
    "not a switch": ("enforce-eager: 1", "enforce-eager must be true or false"),
    "refused": ("calculate-kv-scales: true", "--calculate-kv-scales is refused"),
    "repeated": ("seed: 1\nseed: 2", "'seed' twice"),
    "repeated in two spellings": ("max-num-seqs: 1\nmax_num_seqs: 2", "max.num.seqs.* twice"),
    "a list": ("- seed", "must map flags"),
    "bad syntax": ("seed: 1\ndtype: [a", "not valid YAML: line"),
    "a decimal comma": ("override-generation-config: {temperature: 0,6}", "line 1 has a comma"),
    "Latin-1": ("# é\nserved-model-name: café".encode("latin-1"), "line 2 is not valid UTF-8"),
    "many keys": ("".join(f"k{i}: 1\n" for i in range(100_000)), "more than 100000 values"),
    "two documents": ("seed: 1\n---\nseed: 2", "more than one"),
    "another file": ("config: other.yaml", "cannot name another"),
    "deep": ("hf-overrides: " + "[" * 100_000, "config.yaml"),
    "a cycle": ("hf-overrides: &a [*a]", "nested more than"),
    "a merge of itself": ("hf-overrides: &a {<<: *a}", "nested more than"),
    "a merge of a number": ("<<: 1", "must name maps"),
    "many aliases": (ALIASES, "more than 100000 values"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_explained(config, name):
    text, words = BAD_FILES[name]
    assert re.search(words, misuse(*config(text)))


def test_a_missing_file_is_named(tmp_path):
    assert re.search("absent.yaml.*No such file", misuse("--config", tmp_path / "absent.yaml"))
