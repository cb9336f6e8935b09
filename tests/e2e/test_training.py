"""What a training loop does to a server: pausing, sleep and new weights."""

import json
import shutil

import pytest
import torch

from harness import wire
from harness.adapters import lora_flags
from harness.checkpoints import save_checkpoint
from harness.editing import editing_tensors
from harness.fleet import DEV_MODE, HAND_OVER, control
from harness.gpu import PORTABLE, emulated
from harness.prefixes import CHAT, COLD, FIELDS, PATH, reused, same_reply, token_source
from harness.program import Server
from harness.steering import save_endless_model
from harness.text import HELLO
from harness.tools import TOOLS, parsing
from harness.vision import noise, save_vision_checkpoint, user
from harness.watching import ENDLESS, metric, occupied, wait_for_load

GENERATE = "/inference/v1/generate"
PROMPT = token_source(0)(150)
SLEEPER = "--enable-sleep-mode"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Other weights, saved as a trainer does: in float32, and with no tokenizer."""
    folder = save_checkpoint(tmp_path_factory.mktemp("trained"), seed=1, dtype=torch.float32)
    for file in [*folder.glob("tokenizer*"), *folder.glob("*.jinja")]:
        file.unlink()
    return folder


@pytest.fixture(scope="module")
def lora(tiny_adapters):
    return lora_flags({"tuned": tiny_adapters["dora"]})


@pytest.fixture(scope="module")
def before(tiny_checkpoint, lora):
    with Server(tiny_checkpoint, COLD, *lora, *parsing("hermes")) as server:
        yield server


@pytest.fixture(scope="module")
def after(tiny_checkpoint, trained, lora):
    with Server(
        trained, COLD, *lora, "--dtype", "bfloat16", "--tokenizer", tiny_checkpoint
    ) as server:
        yield server


@pytest.fixture
def endless(tmp_path):
    with Server(
        save_endless_model(tmp_path), "--load-format", "dummy", SLEEPER, env=DEV_MODE
    ) as server:
        yield server


def fingerprint(server):
    return server.call(PATH, prompt=[5], max_tokens=1)["system_fingerprint"]


def test_the_routes_need_dev_mode_and_no_web_page_can_use_them(before, endless):
    for path in ("/pause", "/sleep", "/update_weights", "/collective_rpc"):
        assert before.post(path, {}).status_code == 404
    assert (
        endless.request("POST", "/pause", headers={"Origin": "https://example.org"}).status_code
        == 400
    )
    assert "abort, wait, keep" in endless.request("POST", "/pause?mode=soon").text
    assert endless.get("/is_paused").json() == {"is_paused": False}


@pytest.mark.sanitize
def test_a_pause_aborts_and_refuses_until_it_ends(endless):
    with occupied(endless, return_token_ids=True) as running:
        assert control(endless, "/pause") == {"status": "paused"}
        status, body = running.read_json()
    assert (status, body["choices"][0]["finish_reason"]) == (200, "abort")
    assert len(body["choices"][0]["token_ids"]) == body["usage"]["completion_tokens"]
    assert endless.get("/is_paused").json() == {"is_paused": True}
    assert (
        endless.post(PATH, {"prompt": [5]}).status_code,
        endless.get("/health").status_code,
    ) == (503, 200)
    assert control(endless, "/resume") == {"status": "resumed"}
    endless.complete([5])


@pytest.mark.sanitize
def test_a_pause_may_wait_for_the_requests_in_flight(endless):
    with (
        occupied(endless) as running,
        wire.Connection(endless, wire.request("/pause?mode=wait", {})) as pausing,
    ):
        while not endless.get("/is_paused").json()["is_paused"]:
            pass
        assert endless.post(PATH, ENDLESS).status_code == 503
        wait_for_load(endless, running=1)
        running.close()
        assert pausing.read_json() == (200, {"status": "paused"})


@pytest.mark.sanitize
@pytest.mark.parametrize("flags", [(), ("-dp", 2, "--async-scheduling")], ids=["one", "two"])
def test_requests_that_are_kept_through_sleep_end_as_they_would_have(tmp_path, flags):
    model = save_checkpoint(tmp_path, "qwen3_5_text", max_position_embeddings=4096)
    body = FIELDS | {
        "prompt": PROMPT,
        "max_tokens": 1500,
        "n": 2,
        "logprobs": 0,
        "repetition_penalty": 1.1,
    }
    with Server(model, SLEEPER, *flags, env=DEV_MODE) as server:
        expected = server.call(PATH, **body)["choices"]
        control(server, "/pause?mode=keep")
        with wire.Connection(server, wire.request(PATH, body)) as kept:
            wait_for_load(server, 0, 2)
            for pause, resume in [
                ("/pause?mode=keep", "/resume"),
                ("/sleep?mode=keep", "/wake_up"),
            ] * 5:
                control(server, pause)
                control(server, resume)
            assert kept.read_json()[1]["choices"] == expected


def test_sleep_frees_the_memory_and_waking_gives_the_same_answers(tmp_path):
    model = save_checkpoint(tmp_path / "model", vocab_size=2**18)

    def resident():
        return next(
            float(row.split()[1])
            for row in server.get("/metrics").text.splitlines()
            if row.startswith("process_resident")
        )

    with Server(model, SLEEPER, env=DEV_MODE) as server:
        expected, awake = server.call(PATH, **FIELDS, prompt=PROMPT)["choices"], resident()
        assert control(server, "/sleep?level=2") == {"status": "sleeping", "level": 2}
        assert resident() < awake - 0.9 * (model / "model.safetensors").stat().st_size
        assert metric(server, "engine_sleep_state", sleep_state="discard_all") == 1
        assert "asleep" in server.post(PATH, {"prompt": "a"}).text
        assert "asleep" in server.request("POST", "/resume").text
        shutil.rmtree(model)
        assert server.request("POST", "/wake_up?tags=all&tags=weights").status_code == 400
        assert control(server, "/wake_up?tags=weights")["status"] == "sleeping"
        assert server.get("/is_sleeping").json() == {"is_sleeping": True}
        assert control(server, "/wake_up?tags=kv_cache")["status"] == "awake"
        assert server.call(PATH, **FIELDS, prompt=PROMPT)["choices"] == expected


def test_weights_that_were_overwritten_during_sleep_need_an_update(tiny_checkpoint, tmp_path):
    model = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    other = save_checkpoint(tmp_path / "other", seed=1)
    with Server(model, SLEEPER, env=DEV_MODE) as server, Server(other, COLD) as cold:
        control(server, "/sleep")
        shutil.copyfile(other / "model.safetensors", model / "model.safetensors")
        assert "update them instead" in server.request("POST", "/wake_up").text
        assert server.call("/collective_rpc", method="reload_weights") == {"results": [None]}
        control(server, "/wake_up")
        assert reused(server, cold, PROMPT) == 0


@pytest.mark.sanitize
@pytest.mark.parametrize("flags", [(), ("-dp", 2, "-tp", 2)], ids=["one", "several"])
def test_nothing_stale_survives_an_update(
    tiny_checkpoint, trained, lora, before, after, tmp_path, flags
):
    with Server(
        tiny_checkpoint,
        "--kv-cache-dir",
        tmp_path,
        "--self-check",
        "off",
        *lora,
        *flags,
        env=DEV_MODE,
    ) as server:
        for model in (None, "tuned"):
            reused(server, before, PROMPT, model=model, **HAND_OVER)
        assert server.get("/get_world_size").json() == {"world_size": 4 if flags else 1}
        server.call("/update_weights", weight_dir=str(trained))
        assert [reused(server, after, PROMPT, model=model) for model in (None, "tuned")] == [0, 0]
        assert fingerprint(server) == fingerprint(after) != fingerprint(before)
        assert "self-check: quick passed" in server.log
        server.call(
            "/collective_rpc",
            method="reload_weights",
            kwargs={"weights_path": str(tiny_checkpoint)},
        )
        assert reused(server, before, PROMPT) == 128


def test_a_kept_request_goes_on_under_the_new_weights_alone(tiny_checkpoint, trained, after):
    body = FIELDS | {"prompt": [5, 6], "max_tokens": 400, "logprobs": 0, "stream": True}
    with Server(tiny_checkpoint, "--threads", 1, env=DEV_MODE) as server:
        control(server, "/pause?mode=keep")
        with wire.Connection(server, wire.request(PATH, body)) as kept:
            wait_for_load(server, 0, 1)
            with wire.Connection(
                server,
                wire.request("/resume", {})
                + wire.request("/pause?mode=keep&clear_cache=false", {}),
            ) as both:
                assert both.read_json()[0] == both.read_json()[0] == 200
            made = int(metric(server, "iteration_tokens_total_count"))
            server.call("/update_weights", weight_dir=str(trained))
            control(server, "/resume")
            chunks = [chunk["choices"][0] for chunk in wire.parse_events(kept.read_stream().read())]
    # A step gives a token or more, so the old weights' tokens end at or after `made`.
    tokens = [chunk["token_ids"][0] for chunk in chunks]
    rest = wire.stream(after, PATH, **body, resume_token_ids=tokens[: made + 16])
    assert [chunk["choices"][0] for chunk in rest] == chunks[made + 16 :]


def broken_copies(source, folder):
    yield "not a folder", folder / "absent"
    yield "qwen3 model is being served", save_checkpoint(folder / "llama", "llama")
    yield "where the served model has", save_checkpoint(folder / "wider", intermediate_size=200)
    cut = shutil.copytree(source, folder / "cut")
    (cut / "model.safetensors").write_bytes((source / "model.safetensors").read_bytes()[:-100])
    yield "model.safetensors", cut
    diverged = shutil.copytree(source, folder / "diverged")
    with editing_tensors(diverged / "model.safetensors") as tensors:
        tensors["model.layers.0.mlp.up_proj.weight"][:] = torch.nan
    yield "finite", diverged


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_bad_folder_leaves_the_old_weights_serving(tiny_checkpoint, before, tmp_path, device):
    """The GPU is too full for two models, so there the old weights are loaded again."""
    on_gpu = (*PORTABLE, "--self-check", "off") if device == "cuda" else ()
    with Server(
        tiny_checkpoint, *on_gpu, env=DEV_MODE | (emulated(mib=256) if on_gpu else {})
    ) as server:
        for words, folder in broken_copies(tiny_checkpoint, tmp_path):
            response = server.post("/update_weights", {"weight_dir": str(folder)})
            assert (response.status_code, words in response.text) == (400, True), response.text
        assert server.log.count("model: ") == (3 if on_gpu else 2)
        same_reply(server, before, PATH, prompt=[5, 6])
        assert fingerprint(server) == fingerprint(before)


def test_a_rollouts_logprobs_are_those_of_scoring_it_afterwards(before):
    sampling = {"n": 4, "seed": 1, "max_tokens": 30, "ignore_eos": True, "logprobs": 0}
    for choice in before.call(GENERATE, token_ids=PROMPT, sampling_params=sampling)["choices"]:
        scoring = {"max_tokens": 1, "prompt_logprobs": 0}
        scored = before.call(
            GENERATE, token_ids=PROMPT + choice["token_ids"], sampling_params=scoring
        )["prompt_logprobs"]
        assert [
            {str(each["token_id"]): each["logprob"]} for each in choice["logprobs"]["content"]
        ] == [
            {token: entry["logprob"] for token, entry in position.items()}
            for position in scored[len(PROMPT) :]
        ]


def assert_renders_faithfully(server, path, **body):
    body |= {"seed": 2, "return_token_ids": True}
    rendered = server.call(f"{path}/render", **body)
    each = rendered if path == PATH else [rendered]
    actual = [
        choice["token_ids"] for one in each for choice in server.call(GENERATE, **one)["choices"]
    ]
    assert actual == [choice["token_ids"] for choice in server.call(path, **body)["choices"]]
    return each[0]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (PATH, {"prompt": ["a", "Hello there"], "n": 2, "top_k": 5, "bad_words": ["the"]}),
        (PATH, {"prompt": "a", "guided_regex": "[0-9]{5}", "truncate_prompt_tokens": 1}),
        (CHAT, {"messages": HELLO, "max_completion_tokens": 9, "logprobs": True, "min_p": 0.1}),
        (CHAT, {"messages": HELLO, "max_tokens": 20, "tools": TOOLS, "tool_choice": "required"}),
    ],
    ids=["prompts", "regex", "chat", "tools"],
)
def test_what_is_rendered_generates_the_same_tokens(before, path, body):
    assert_renders_faithfully(before, path, **body)


def test_a_rendered_conversation_keeps_its_images(tmp_path):
    with Server(save_vision_checkpoint(tmp_path)) as server:
        rendered = assert_renders_faithfully(
            server, CHAT, messages=[user(noise(16, 16))], max_tokens=8
        )
        edited = rendered | {"token_ids": rendered["token_ids"][1:]}
        assert "is not the prompt" in server.post(GENERATE, edited).text


def test_the_token_route_gives_text_on_request_and_refuses_what_it_cannot_do(before):
    body = before.call("/v1/responses/render", input="Hello", max_output_tokens=6, seed=1)
    (choice,) = before.call(GENERATE, **body, output_mode="text")["choices"]
    assert (
        choice["text"]
        == before.call(CHAT, messages=HELLO, max_tokens=6, seed=1)["choices"][0]["message"][
            "content"
        ]
    )
    for fields in (
        {"features": {}},
        {"output_mode": "derender"},
        {"token_ids": []},
        {"sampling_params": {"logits_processors": ["a"]}},
    ):
        assert before.post(GENERATE, body | fields).status_code == 400, json.dumps(fields)
