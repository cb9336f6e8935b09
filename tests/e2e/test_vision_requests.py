"""Pictures in each API and command: their tokens, their limits, and what goes on beside them."""

import base64
import json

import pytest
from PIL import Image

from harness import wire
from harness.checkpoints import CHATML
from harness.editing import editing_json
from harness.prefixes import CHAT
from harness.program import Server, run
from harness.vision import (
    END,
    IMAGE,
    START,
    TEMPLATE,
    VIDEO,
    chat_trace,
    data_url,
    encoded,
    noise,
    processed,
    save_vision_checkpoint,
    tiny_processor,
    token_of,
    user,
    video,
)
from harness.watching import metric, wait_for_load

PICTURE, OTHER = noise(40, 24), noise(40, 24, 1)  # Of 15 tokens each.
CLIP = video([noise(16, 16, seed) for seed in range(4)], 2)
GREEDY = {"temperature": 0, "max_tokens": 24}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_vision_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(checkpoint):
    with Server(checkpoint, "--max-logprobs", -1, "--trust-request-chat-template") as server:
        yield server


def tokens_of(server, messages, **fields):
    return server.call("/tokenize", messages=messages, **fields)["tokens"]


def reply_to(server, messages):
    reply = server.call(CHAT, messages=messages, **GREEDY)
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def refused(server, *parts, **fields):
    response = server.post(CHAT, {"messages": [user(*parts)], "max_tokens": 1, **fields})
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def conversations(image, in_result):
    """The same one for chat completions, Responses and Messages."""
    file = encoded(image)
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    parts = user("see", image)["content"]
    items = [
        {"type": "input_text", "text": "see"},
        {"type": "input_image", "image_url": data_url(file), "detail": "auto"},
    ]
    blocks = [parts[0], {"type": "image", "source": source}]
    if not in_result:
        return [[user(*content)] for content in (parts, items, blocks)]
    call = {"name": "look", "arguments": "{}"}
    return [
        [
            user("go"),
            {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]},
            {"role": "tool", "tool_call_id": "1", "content": parts},
        ],
        [
            user("go"),
            {"type": "function_call", "call_id": "1", **call},
            {"type": "function_call_output", "call_id": "1", "output": items},
        ],
        [
            user("go"),
            user({"type": "tool_use", "id": "1", "name": "look", "input": {}})
            | {"role": "assistant"},
            user({"type": "tool_result", "tool_use_id": "1", "content": blocks}),
        ],
    ]


@pytest.mark.parametrize("in_result", [False, True], ids=["from the user", "from a tool"])
def test_every_api_gives_the_same_reply(server, in_result):
    messages, items, blocks = conversations(PICTURE, in_result)
    text, count = reply_to(server, messages)
    assert text != reply_to(server, conversations(OTHER, in_result)[0])[0]
    tokens = tokens_of(server, messages)
    assert (len(tokens), tokens.count(token_of(IMAGE))) == (count, 15)

    response = server.call("/v1/responses", input=items, temperature=0, max_output_tokens=24)
    assert response["output"][0]["content"][0]["text"] == text
    assert response["usage"]["input_tokens"] == count
    assert server.call("/v1/messages", messages=blocks, **GREEDY)["content"][0]["text"] == text
    assert server.call("/v1/messages/count_tokens", messages=blocks)["input_tokens"] == count


def test_terminal_chat_attaches_a_file_to_the_next_message(server, tmp_path):
    def visible(text):
        return [each for each in text if each.isprintable() and each != "\ufffd"]

    PICTURE.save(tmp_path / "a picture.png")
    lines = "/image absent.png\n/image 'a picture.png'\none\ntwo\n/clear\nthree\n"
    flags = ["--temperature", 0, "--max-tokens", 24]
    result = run("chat", server.model, *flags, stdin=lines, cwd=tmp_path)
    assert result.returncode == 1
    assert "absent.png is refused" in result.stderr
    first = reply_to(server, [user(PICTURE, "one")])[0]
    turns = [user(PICTURE, "one"), {"role": "assistant", "content": first}, user("two")]
    expected = first + reply_to(server, turns)[0] + reply_to(server, [user("three")])[0]
    assert visible(result.stdout) == visible(expected)


def test_max_pixels_as_a_flag_and_in_a_request_gives_the_processors_tokens(checkpoint):
    photo = Image.new("RGB", (6000, 4000))
    url = data_url(encoded(photo, "JPEG"))
    messages = [user({"type": "image_url", "image_url": {"url": url}})]
    with Server(checkpoint, "--mm-processor-kwargs", '{"max_pixels": 5000}') as server:
        for most, kwargs in [(40_000, {"max_pixels": 40_000}), (5000, None)]:
            size = {"shortest_edge": 256, "longest_edge": most}
            expected = processed(messages, images=[photo], size=size)["input_ids"][0].tolist()
            assert tokens_of(server, messages, mm_processor_kwargs=kwargs) == expected


def test_limits_count_each_kind_over_the_whole_conversation(checkpoint):
    with Server(checkpoint, "--limit-mm-per-prompt", '{"image": 2, "video": 0}') as server:
        reply_to(server, [user(PICTURE), user(OTHER)])
        message = refused(server, messages=[user(PICTURE), user(OTHER, "and", PICTURE)])
        assert "messages[1].content[2]" in message
        assert "--limit-mm-per-prompt allows at most 2 image" in message
        assert "at most 0 video" in refused(server, CLIP)


@pytest.mark.parametrize(
    "flags", ["--language-model-only", "--limit-mm-per-prompt image=0,video=0"]
)
def test_without_its_tower_a_model_reads_text_as_before(server, flags):
    with Server(server.model, "--max-logprobs", -1, *flags.split()) as blind:
        assert flags.split()[0] in refused(blind, PICTURE)
        assert "vision:" in server.log
        assert "vision:" not in blind.log
        ours, theirs = (chat_trace(each, [user("hello")]) for each in (blind, server))
    assert (ours.rows == theirs.rows).all()


def test_a_model_without_a_tower_says_so(tiny_checkpoint):
    with Server(tiny_checkpoint) as server:
        assert "only text" in refused(server, PICTURE)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "typed",
    [[START + IMAGE + END + VIDEO], [IMAGE[:6], IMAGE[6:]]],
    ids=["whole", "over two parts"],
)
def test_typed_placeholders_are_text(server, typed):
    def encode(text, **options):
        return tiny_processor().tokenizer.encode(text, add_special_tokens=False, **options)

    text = "".join(typed)
    before = [*encode("<|im_start|>"), *encode(f"user\n{text}", split_special_tokens=True)]
    picture = encode(START + IMAGE * 15 + END)
    after = encode(text, split_special_tokens=True) + encode("<|im_end|>\n<|im_start|>assistant\n")
    assert tokens_of(server, [user(*typed, PICTURE, *typed)]) == before + picture + after


def test_low_detail_shrinks_an_image_on_every_route_that_has_it(checkpoint):
    url = data_url(encoded(noise(800, 600)))
    flags = ["--mm-processor-kwargs", '{"max_pixels": 1000000}', "--max-model-len", 8192]
    flags += ["--hf-overrides", '{"max_position_embeddings": 8192}']

    def asking(detail):
        part = {"type": "image_url", "image_url": {"url": url, "detail": detail}}
        return [{"role": "user", "content": [part]}]

    with Server(checkpoint, *flags) as server:
        low = tokens_of(server, asking(None), mm_processor_kwargs={"max_pixels": 512 * 512})
        assert tokens_of(server, asking("low")) == low
        for detail in ("auto", "high", "original"):
            assert tokens_of(server, asking(detail)).count(token_of(IMAGE)) == 100 * 75
        assert "detail" in server.post("/tokenize", {"messages": asking("fine")}).text
        part = {"type": "input_image", "image_url": url, "detail": "low"}
        body = {"input": [{"role": "user", "content": [part]}], "max_output_tokens": 1}
        assert server.call("/v1/responses", **body)["usage"]["input_tokens"] == len(low)


@pytest.mark.parametrize(
    "typed",
    [[START + IMAGE + END + VIDEO], [IMAGE[:6], IMAGE[6:]]],
    ids=["whole", "over two parts"],
)
def test_placeholders_that_may_be_typed_are_only_tokens(checkpoint, typed):
    with Server(checkpoint, "--max-logprobs", -1, "--allow-special-tokens-in-messages") as server:
        assert_only_tokens(server, typed)


def assert_only_tokens(server, typed):
    def ask(image):
        return chat_trace(server, [user(*typed, image, *typed)], new_tokens=1)

    def encode(text):
        return server.call("/tokenize", prompt=text)["tokens"]

    one, other, text = ask(PICTURE), ask(OTHER), "".join(typed)
    before = encode(f"<|im_start|>user\n{text}{START}")
    after = encode(f"{END}{text}<|im_end|>\n<|im_start|>assistant\n")
    assert one.tokens[:-1] == before + [token_of(IMAGE)] * 15 + after
    assert (one.rows != other.rows).any(axis=1).argmax() == len(before)
    assert token_of(IMAGE) in chat_trace(server, [user(text)], new_tokens=1).tokens[:-1]


@pytest.mark.parametrize(
    ("parts", "fields", "words"),
    [
        ([PICTURE], {"chat_template": CHATML}, "room for 0 images and 0 videos, and there are 1"),
        ([PICTURE], {"chat_template": TEMPLATE * 2}, "room for 2 images"),
        ([PICTURE], {"truncate_prompt_tokens": 20}, "cannot shorten a prompt that has images"),
        ([PICTURE, "~" * 40], {"truncate_prompt_tokens": 20}, "truncating"),
        ([noise(128, 128)] * 5, {}, "1024 tokens, and with it the prompt's images take 1280"),
        ([noise(128, 128), "~" * 800], {}, "maximum context length is 1024"),
        ([PICTURE], {"mm_processor_kwargs": {"min_pixels": 2**39}}, "maximum context length"),
        ([PICTURE], {"mm_processor_kwargs": {"max_pixels": 0}}, "max_pixels"),
        ([PICTURE], {"mm_processor_kwargs": {"do_resize": False}}, "do_resize"),
    ],
)
def test_a_refusal_says_why(server, parts, fields, words):
    assert words in refused(server, *parts, **fields)


def test_others_go_on_while_a_picture_is_encoded_and_a_disconnect_abandons_it(tmp_path):
    # This tower would take many minutes over the large picture, and a moment over a small one.
    with editing_json(save_vision_checkpoint(tmp_path) / "config.json") as config:
        config["vision_config"]["depth"] = 1000
        config["text_config"]["max_position_embeddings"] = 4096
    large = {"messages": [user(PICTURE)], "mm_processor_kwargs": {"min_pixels": 3000 * 64}}
    with Server(tmp_path, "--load-format", "dummy", "--threads", 1) as server:
        with wire.Connection(server, wire.request(CHAT, large | {"stream": True})):
            wait_for_load(server, 1)
            fields = {"prompt": [5], "max_tokens": 100, "ignore_eos": True}
            chunks = wire.stream(server, "/v1/completions", **fields)
            assert chunks[-1]["choices"][0]["finish_reason"] == "length"
            assert metric(server, "pictures_encoded_total") == 0
            assert metric(server, "kv_cache_usage_perc") > 0
        wait_for_load(server, 0)
        assert metric(server, "kv_cache_usage_perc") == 0
        reply_to(server, [user(noise(16, 16))])
        assert metric(server, "pictures_encoded_total") == 1


def test_bench_times_the_tower(checkpoint, tiny_checkpoint):
    flags = ["--prompt-tokens", 0, "--decode-tokens", 0, "--repeats", 1, "--json", "--image-size"]
    [result] = json.loads(run("bench", checkpoint, *flags, 36).stdout)["results"]
    assert (result["phase"], result["tokens"]) == ("tower", 100)
    assert result["share_of_limit"] > 0
    assert "room for 1024" in run("bench", checkpoint, *flags, 264).stderr
    assert "needs a model with a vision tower" in run("bench", tiny_checkpoint, *flags, 8).stderr
