"""/v1/responses with its store: follow-ups, and responses that run in the background."""

import time

import openai
import pytest

from harness.checkpoints import tiny_tokenizer
from harness.program import PATIENCE, Server
from harness.steering import save_endless_model, spell
from harness.text import HELLO

pytestmark = pytest.mark.sanitize

STORE = {"VLLM_ENABLE_RESPONSES_API_STORE": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_endless_model(tmp_path_factory.mktemp("endless"))
    tiny_tokenizer().save_pretrained(folder)
    flags = ("--load-format", "dummy", "--threads", 1)
    with Server(folder, *flags, env=STORE) as server:
        yield server


@pytest.fixture
def responses(server):
    return server.client().responses


def saying(*letters):
    steering = spell(*letters)
    return {"max_output_tokens": steering.pop("max_tokens"), "extra_body": steering}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_response_is_kept_until_it_is_deleted(responses):
    response = responses.create(input="hello", **saying("X"))
    assert responses.retrieve(response.id) == response
    responses.delete(response.id)
    for act in (responses.retrieve, responses.delete, responses.cancel):
        with pytest.raises(openai.NotFoundError):
            act(response.id)


def test_a_streamed_response_is_kept_too(responses):
    *_, last = responses.create(input="hello", stream=True, **saying("X"))
    assert responses.retrieve(last.response.id) == last.response


def test_a_request_may_decline_to_be_kept(responses):
    response = responses.create(input="hello", store=False, **saying("X"))
    with pytest.raises(openai.NotFoundError):
        responses.create(input="more", previous_response_id=response.id, max_output_tokens=1)


def test_a_follow_up_sees_the_earlier_turns_but_not_their_instructions(responses):
    first = responses.create(input="one", instructions="be brief", **saying("X", "Y"))
    second = responses.create(input="two", previous_response_id=first.id, **saying("Z"))
    third = responses.create(input="three", previous_response_id=second.id, **saying("W"))
    messages = [
        {"role": ("user", "assistant")[place % 2], "content": text}
        for place, text in enumerate(["one", "XY", "two", "Z", "three"])
    ]
    prompt = tiny_tokenizer().apply_chat_template(messages, add_generation_prompt=True)
    assert third.usage.input_tokens == len(prompt["input_ids"])
    assert third.previous_response_id == second.id


@pytest.mark.parametrize("kind", [{"type": "item_reference"}, {"type": None}, {}])
def test_a_reference_stands_for_a_stored_item(responses, kind):
    first = responses.create(input="one", **saying("X", "Y"))
    (item,) = first.output
    one, two = ({"role": "user", "content": text} for text in ("one", "two"))
    referring = [one, {"id": item.id, **kind}, two]
    count = responses.input_tokens.count
    assert count(input=referring) == count(input=[one, item, two]) != count(input=[one, two])
    assert count(input=referring) == count(input="two", previous_response_id=first.id)
    usage = responses.create(input=referring, **saying("Z")).usage
    assert usage.input_tokens == count(input=referring).input_tokens
    with pytest.raises(openai.NotFoundError):
        count(input=[one, {"id": item.id + "0", **kind}])
    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        count(input=referring)


def test_another_key_cannot_refer_to_an_item(tiny_checkpoint):
    with Server(tiny_checkpoint, "--api-key", "a", "b", env=STORE) as server:
        owner, other = (server.client().with_options(api_key=key).responses for key in "ab")
        (item,) = owner.create(input="one", **saying("X")).output
        referring = [{"type": "item_reference", "id": item.id}, *HELLO]
        owner.create(input=referring, max_output_tokens=1)
        for act in (other.create, other.input_tokens.count):
            with pytest.raises(openai.NotFoundError):
                act(input=referring)


def test_a_background_response_is_fetched_when_it_is_done(responses):
    started = responses.create(input="hello", background=True, **saying("X", "Y"))
    assert (started.status in ("queued", "in_progress"), started.output) == (True, [])
    wait_until(lambda: responses.retrieve(started.id).output)
    assert responses.retrieve(started.id).output_text == "XY"
    with pytest.raises(openai.BadRequestError):
        responses.cancel(started.id)


@pytest.mark.parametrize("end", ["cancel", "delete"])
def test_a_background_response_outlives_its_connection_until_it_is_ended(server, responses, end):
    with server.client() as client:
        endless = client.responses.create(
            input="hello", background=True, extra_body={"ignore_eos": True}
        )
    responses.create(input="hello", **saying("X"))  # The server has seen the hang-up by now.
    assert responses.retrieve(endless.id).status == "in_progress"
    wait_until(lambda: server.get("/load").json()["server_load"] == 1)
    getattr(responses, end)(endless.id)
    wait_until(lambda: server.get("/load").json()["server_load"] == 0)
    after = server.get(f"/v1/responses/{endless.id}")
    assert after.json()["status"] == "cancelled" if end == "cancel" else after.status_code == 404
