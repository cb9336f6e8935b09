"""/v1/completions and the small routes, in vLLM's shapes."""

import json

import httpx
import numpy as np
import pytest
import tokenizers

from harness.checkpoints import SHAPE, tiny_tokenizer
from harness.program import Server, run
from harness.steering import EOS, encode, load_reference, logits_of, spell, variant
from harness.wire import stream

PATH = "/v1/completions"
TEXT = "The quick brown fox"
CONTEXT = 64
TOLERANCE = 1e-4

# The client marks this whole route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    flags = ["--dtype", "float32", "--max-model-len", CONTEXT, "--served-model-name", "tiny", "alt"]
    with Server(tiny_checkpoint, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def reference(tiny_checkpoint):
    return load_reference(tiny_checkpoint)


def streamed(server, prompt, **fields):
    return [chunk["choices"][0] for chunk in stream(server, PATH, prompt=prompt, **fields)]


def test_unicodes_line_breaks_do_not_cut_an_event_for_httpx(server):
    text = "a\x85b\u2028c\u2029d\\\u2028"
    body = {"prompt": text, "echo": True, "max_tokens": 1, "stream": True}
    with httpx.stream("POST", server.url + PATH, json=body) as reply:
        *events, end = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
    assert end == "[DONE]"
    assert "".join(json.loads(each)["choices"][0]["text"] for each in events).startswith(text)


def test_the_openai_client_reads_a_completion(server):
    reply = server.client().completions.create(
        model="alt", prompt=TEXT, extra_body=spell("X", "Y", "Z")
    )
    type(reply).model_validate(reply.to_dict())  # The client checks nothing unless asked.
    assert (reply.object, reply.model, reply.id[:5]) == ("text_completion", "tiny", "cmpl-")
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [("XYZ", "length")]
    size = len(encode(TEXT))
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (size, 3, size + 3)


def test_the_openai_client_reads_a_stream(server):
    chunks = list(
        server.client().completions.create(
            model="tiny", prompt=TEXT, stream=True, extra_body=spell("X", "Y", "Z")
        )
    )
    parts = [(chunk.choices[0].text, chunk.choices[0].finish_reason) for chunk in chunks]
    assert parts == [("X", None), ("Y", None), ("Z", "length")]
    assert len({chunk.id for chunk in chunks}) == 1


def test_a_request_may_name_its_reply(server):
    assert server.call(PATH, prompt=TEXT, request_id="mine")["id"] == "cmpl-mine"
    assert server.call(PATH, prompt=TEXT)["id"] != server.call(PATH, prompt=TEXT)["id"]


def test_text_and_token_ids_are_the_same_prompt(server):
    choice = server.complete(TEXT)
    assert choice == server.complete(encode(TEXT))
    assert choice["prompt_token_ids"] == encode(TEXT)
    assert choice["text"] == tiny_tokenizer().decode(choice["token_ids"], skip_special_tokens=True)


@pytest.mark.parametrize("form", [str, encode])
def test_choices_are_numbered_by_prompt_and_then_by_sample(server, form):
    prompts = ["The dog", "Question: what", "12345"]
    fields = {"temperature": 1, "ignore_eos": True, "return_token_ids": True}
    reply = server.call(PATH, prompt=[form(text) for text in prompts], n=2, seed=7, **fields)
    alone = [server.complete(text, seed=seed, **fields) for text in prompts for seed in (7, 8)]
    assert reply["choices"] == [{**choice, "index": index} for index, choice in enumerate(alone)]
    assert reply["usage"]["prompt_tokens"] == sum(len(encode(text)) for text in prompts)
    assert reply["usage"]["completion_tokens"] == 6 * 16


@pytest.mark.sanitize
def test_a_stream_adds_up_to_the_whole_reply(server):
    fields = {"n": 2, "seed": 1, "max_tokens": 40, "logprobs": 2, "return_token_ids": True}
    parts = streamed(server, [TEXT, "café"], **fields)
    for whole in server.call(PATH, prompt=[TEXT, "café"], **fields)["choices"]:
        own = [part for part in parts if part["index"] == whole["index"]]
        assert "".join(part["text"] for part in own) == whole["text"]
        assert sum((part["token_ids"] for part in own), []) == whole["token_ids"]
        for key, values in whole["logprobs"].items():
            assert sum((part["logprobs"][key] for part in own), []) == values
        nothing = [None] * (len(own) - 1)
        assert [part["finish_reason"] for part in own] == [*nothing, whole["finish_reason"]]
        assert [part["prompt_token_ids"] for part in own] == [whole["prompt_token_ids"], *nothing]


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        (None, [None, None]),
        ({"continuous_usage_stats": True}, [None, None]),
        ({"include_usage": True}, [None, None, 2]),
        ({"include_usage": True, "continuous_usage_stats": True}, [1, 2, 2]),
    ],
)
def test_stream_options_choose_which_chunks_carry_usage(server, options, counts):
    chunks = stream(server, PATH, prompt=TEXT, stream_options=options, **spell("X", "Y"))
    assert [chunk.get("usage", {}).get("completion_tokens") for chunk in chunks] == counts
    assert [len(chunk["choices"]) for chunk in chunks] == [1, 1, 0][: len(counts)]


def test_logprobs_are_those_of_transformers_before_any_penalty(server, reference):
    fields = {"temperature": 2, "seed": 3, "repetition_penalty": 1.5, "ignore_eos": True}
    choice = server.complete(TEXT, logprobs=3, return_tokens_as_token_ids=True, **fields)
    tokens, logprobs = choice["token_ids"], choice["logprobs"]
    rows = logits_of(reference, encode(TEXT) + tokens[:-1])[-len(tokens) :].log_softmax(-1)
    assert logprobs["tokens"] == [f"token_id:{token}" for token in tokens]
    for token, row, value, top in zip(
        tokens, rows, logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True
    ):
        shown = [token, *row.topk(3).indices.tolist()]
        assert top == pytest.approx({f"token_id:{i}": row[i].item() for i in shown}, abs=TOLERANCE)
        assert value == top[f"token_id:{token}"]


def test_logprobs_read_back_as_exact_float32_values(server):
    tops = server.complete(TEXT, logprobs=20)["logprobs"]["top_logprobs"]
    values = [value for top in tops for value in top.values()]
    assert len(values) > 100
    assert values == np.float32(values).tolist()


def test_logprobs_name_tokens_and_count_offsets_in_characters(server):
    logprobs = server.complete([0], logprobs=0, **spell("é", " dog", "!"))["logprobs"]
    assert logprobs["tokens"] == ["é", " dog", "!"]
    assert logprobs["text_offset"] == [0, 1, 5]
    assert [list(top) for top in logprobs["top_logprobs"]] == [["é"], [" dog"], ["!"]]


def test_prompt_logprobs_rank_each_token_of_the_prompt(server, reference):
    prompt = encode(TEXT)
    first, *positions = server.complete(prompt, prompt_logprobs=2)["prompt_logprobs"]
    assert first is None
    rows = logits_of(reference, prompt[:-1]).log_softmax(-1)
    for token, row, entries in zip(prompt[1:], rows, positions, strict=True):
        assert entries == {
            str(i): {
                "logprob": pytest.approx(row[i].item(), abs=TOLERANCE),
                "rank": (row >= row[i]).sum().item(),
                "decoded_token": tiny_tokenizer().decode([i]),
            }
            for i in [token, *row.topk(2).indices.tolist()]
        }


def test_extras_are_null_unless_asked_for(server):
    choice = server.call(PATH, prompt=TEXT, unknown_field=1)["choices"][0]
    for key in ("logprobs", "prompt_logprobs", "token_ids", "prompt_token_ids"):
        assert choice[key] is None


@pytest.mark.parametrize(
    ("size", "fields", "count"),
    [
        (4, {}, 16),
        (4, {"max_tokens": 1}, 1),
        (4, {"max_tokens": None}, CONTEXT - 4),
        (4, {"max_tokens": 10**12}, CONTEXT - 4),
        (4, {"max_tokens": 100, "min_tokens": 100}, CONTEXT - 4),
        (CONTEXT - 1, {}, 1),
    ],
)
def test_a_reply_ends_at_max_tokens_or_the_end_of_the_context(server, size, fields, count):
    choice = server.complete([5] * size, ignore_eos=True, **fields)
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (count, "length")


(B,) = encode("B")
KEEP = {"include_stop_str_in_output": True}
SPECIAL = {"skip_special_tokens": False}


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("fields", "text", "finish_reason", "stop_reason"),
    [
        ({}, "AB dogC", "stop", None),
        ({"max_tokens": 5}, "AB dogC", "stop", None),
        (SPECIAL, "AB dogC", "stop", None),
        (SPECIAL | KEEP, "AB dogC<|im_end|>", "stop", None),
        ({"ignore_eos": True}, "AB dogCD", "length", None),
        ({"ignore_eos": True} | SPECIAL, "AB dogC<|im_end|>D", "length", None),
        ({"ignore_eos": True, "stop_token_ids": [EOS]}, "AB dogC", "stop", EOS),
        ({"min_tokens": 4}, "AB dogC", "stop", None),
        ({"min_tokens": 5}, "AB dogCD", "stop", None),
        ({"stop_token_ids": [B]}, "A", "stop", B),
        ({"stop_token_ids": [B]} | KEEP, "AB", "stop", B),
        ({"stop_token_ids": [B], "min_tokens": 2}, "A dog", "stop", B),
        ({"stop": "o"}, "AB d", "stop", "o"),
        ({"stop": "AB d"}, "", "stop", "AB d"),
        ({"stop": "B d"} | KEEP, "AB d", "stop", "B d"),
        ({"stop": ["C", "dog"]}, "AB ", "stop", "dog"),
        ({"stop": "dogC", "max_tokens": 4}, "AB ", "stop", "dogC"),
        ({"stop": "dogC!"}, "AB dogC", "stop", None),
        ({"stop": "B dog", "max_tokens": 2}, "AB", "length", None),
        ({"stop": ["A", "C"], "min_tokens": 2}, "AB dog", "stop", "C"),
    ],
)
def test_what_ends_a_reply(server, fields, text, finish_reason, stop_reason):
    fields = spell("A", "B", " dog", "C", EOS, "D") | fields
    for parts in ([server.complete([0], **fields)], streamed(server, [0], **fields)):
        assert "".join(part["text"] for part in parts) == text
        assert parts[-1]["finish_reason"] == finish_reason
        assert parts[-1]["stop_reason"] == stop_reason


@pytest.mark.parametrize(
    ("pieces", "stop", "texts"),
    [
        (["A", "€", "B"], None, ["A", "", "", "€", "B"]),
        (["A", *encode("€")[:2]], None, ["A", "", "\ufffd"]),
        (["A", "€", "B"], "€", ["A", "", "", ""]),
        (["A", "Q", "u", "e", ":", "B"], "Que:", ["A", "", "", "", ""]),
        (["A", "Q", "u", "e", "!", "B"], "Que:", ["A", "", "", "", "Que!", "B"]),
    ],
)
def test_a_stream_holds_back_part_of_a_character_or_a_stop(server, pieces, stop, texts):
    assert [part["text"] for part in streamed(server, [0], stop=stop, **spell(*pieces))] == texts


def test_every_eos_id_of_the_generation_config_ends_a_reply(tiny_checkpoint, tmp_path):
    files = {"generation_config.json": {"eos_token_id": [B, 1]}}
    with Server(variant(tiny_checkpoint, tmp_path, files)) as server:
        for token, stop_reason in [(EOS, None), (B, B), (1, 1)]:
            choice = server.complete([0], **spell("A", token, "C"))
            assert (choice["text"], choice["stop_reason"]) == ("A", stop_reason)
        assert server.complete([0], ignore_eos=True, **spell("A", B, "C"))["text"] == "ABC"


def test_bos_is_added_to_a_text_but_not_to_a_template_that_writes_it(tiny_checkpoint, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(tiny_checkpoint / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    template = "<|endoftext|>{{ messages[0].content }}"
    files = {"tokenizer.json": tokenizer.to_str(), "chat_template.jinja": template}
    expected = tokenizer.encode(TEXT).ids
    assert expected[0] == 0
    with Server(variant(tiny_checkpoint, tmp_path, files)) as server:
        assert server.complete(TEXT)["prompt_token_ids"] == expected
        assert server.complete(TEXT, add_special_tokens=False)["prompt_token_ids"] == expected[1:]
        messages = [{"role": "user", "content": TEXT}]
        chat = server.call(
            "/v1/chat/completions", messages=messages, max_tokens=1, return_token_ids=True
        )
        assert chat["prompt_token_ids"] == expected


def test_tokenize_and_detokenize_agree_with_transformers(server):
    text = "naïve <|im_start|>你好 €\n"
    tokens = encode(text)
    assert server.call("/tokenize", prompt=text, return_token_strs=True) == {
        "count": len(tokens),
        "max_model_len": CONTEXT,
        "tokens": tokens,
        "token_strs": tiny_tokenizer().convert_ids_to_tokens(tokens),
    }
    assert server.call("/tokenize", prompt="")["tokens"] == []
    assert server.call("/detokenize", tokens=tokens) == {"prompt": text}


def test_a_token_beyond_the_tokenizer_spells_nothing(server):
    last = SHAPE["vocab_size"] - 1
    assert server.complete([0], **spell("A", last, "B"))["text"] == "AB"
    assert server.call("/detokenize", tokens=[last]) == {"prompt": ""}


def test_models_lists_every_served_name(server, tiny_checkpoint):
    cards = [(card.id, card.root, card.max_model_len) for card in server.client().models.list()]
    assert cards == [(name, str(tiny_checkpoint), CONTEXT) for name in ("tiny", "alt")]


def test_health_and_version(server):
    assert server.get("/health?probe=1").status_code == 200
    assert server.get("/version").json() == {"version": run("--version").stdout.split()[1]}


def test_a_trailing_slash_is_forgiven(server):
    assert server.get("/health/").status_code == 200
    assert server.call(PATH + "/", prompt=[0], **spell("A"))["choices"][0]["text"] == "A"
