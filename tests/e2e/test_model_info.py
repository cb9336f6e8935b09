"""What a client can learn of the model: its card, and its tokenizer's settings."""

import json

import jinja2
import openai
import pytest

from harness import wire
from harness.checkpoints import tiny_tokenizer
from harness.program import Server
from harness.steering import variant
from harness.text import HELLO, decode, encode

pytestmark = pytest.mark.sanitize

NAMES = ["maker/model", "a b%20+ø?", "plain"]


@pytest.fixture(scope="module")
def server(tiny_checkpoint, tiny_adapters, tmp_path_factory):
    config = json.loads((tiny_checkpoint / "tokenizer_config.json").read_text())
    # Older checkpoints write a token as an object.
    config["bos_token"] = {"__type": "AddedToken", "content": "<|endoftext|>"}
    folder = variant(
        tiny_checkpoint, tmp_path_factory.mktemp("model"), {"tokenizer_config.json": config}
    )
    flags = ["--enable-lora", "--lora-modules", f"team/tuned={tiny_adapters['plain']}"]
    with Server(folder, "--served-model-name", *NAMES, *flags) as server:
        yield server


def test_each_listed_model_is_found_by_its_name(server):
    models = server.client().models
    cards = models.list().data
    assert [card.id for card in cards] == [*NAMES, "team/tuned"]
    for card in cards:
        assert models.retrieve(card.id) == card
        type(card).model_validate(card.to_dict(), strict=True)
    assert server.get("/v1/models/maker/model").json() == cards[0].to_dict()


@pytest.mark.parametrize("name", ["maker", "maker/model/more", "Plain"])
def test_another_name_is_not_found(server, name):
    with pytest.raises(openai.NotFoundError, match=name):
        server.client().models.retrieve(name)


@pytest.mark.parametrize("name", ["%ff", "%00", "%", "%e2%82"])
def test_a_name_that_is_not_text_is_not_found(server, name):
    with wire.Connection(server, wire.request(f"/v1/models/{name}")) as connection:
        assert connection.read_json()[0] == 404


def test_tokenizer_info_has_what_lm_eval_s_remote_tokenizer_reads(server):
    info, reference = server.get("/tokenizer_info").json(), tiny_tokenizer()
    assert (info["eos_token"], info["bos_token"]) == (reference.eos_token, "<|endoftext|>")
    assert info.get("pad_token") == reference.pad_token
    assert encode(server, info["eos_token"], add_special_tokens=False) == [reference.eos_token_id]
    prompt = jinja2.Template(info["chat_template"]).render(
        messages=HELLO, add_generation_prompt=True
    )
    assert prompt == decode(server, server.call("/tokenize", messages=HELLO)["tokens"])
