"""Adapters come, go and take turns, and requests in flight never notice."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from harness import wire
from harness.adapters import (
    TENSORS,
    UPDATING,
    load_adapter,
    lora_flags,
    post_adapter,
    save_adapter,
    served_names,
    unload_adapter,
)
from harness.checkpoints import tiny_tokenizer
from harness.program import Server
from harness.steering import save_endless_model
from harness.watching import ENDLESS, metric, occupied, samples, wait_for_load

pytestmark = pytest.mark.sanitize

PATH = "/v1/completions"
SHORT = {"prompt": [5, 6], "max_tokens": 3, "ignore_eos": True, "temperature": 0, "logprobs": 2}


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    folder = save_endless_model(tmp_path_factory.mktemp("endless"))
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def adapters(endless, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: save_adapter(folder / name, endless, seed) for seed, name in enumerate("abc")}


@pytest.fixture
def start(endless, adapters):
    def server(*flags, env=UPDATING, **more):
        return Server(endless, "--threads", 1, *lora_flags(adapters | more), *flags, env=env)

    return server


def answer(server, model):
    return server.call(PATH, model=model, **SHORT)["choices"]


def post(server, model, body):
    return wire.Connection(server, wire.request(PATH, body | {"model": model}))


def in_use(server):
    """The limit, and the adapters that are running and waiting."""
    [labels] = (s.labels for s in samples(server) if s.name == "vllm:lora_requests_info")
    return labels["max_lora"], labels["running_lora_adapters"], labels["waiting_lora_adapters"]


def test_models_lists_each_adapter_with_its_parent(endless, adapters):
    other = {"name": "x=y", "path": str(adapters["b"]), "base_model_name": "elsewhere"}
    flags = (*lora_flags({"a": adapters["a"]}), json.dumps(other), "--served-model-name", "base")
    with Server(endless, *flags) as server, server.client() as client:
        assert [(model.id, model.root, model.parent) for model in client.models.list()] == [
            ("base", str(endless), None),
            ("a", str(adapters["a"]), "base"),
            ("x=y", str(adapters["b"]), "elsewhere"),
        ]
        # Without vLLM's variable, nothing can be changed.
        assert post_adapter(server, "c", adapters["c"]).status_code == 404
        assert unload_adapter(server, "a").status_code == 404


def test_loading_replacing_and_unloading(start, adapters):
    with start() as server:
        assert "Success" in post_adapter(server, "new", adapters["a"]).text
        for taken in ["new", server.model]:
            assert post_adapter(server, taken, adapters["b"]).status_code == 400
        assert answer(server, "new") == answer(server, "a")
        load_adapter(server, "new", adapters["b"], load_inplace=True)
        assert answer(server, "new") == answer(server, "b") != answer(server, "a")

        assert "Success" in unload_adapter(server, "new").text
        assert unload_adapter(server, "new").status_code == 404
        assert server.post(PATH, SHORT | {"model": "new"}).status_code == 404
        assert served_names(server) == [server.model, *adapters]


def test_an_adapter_waits_for_a_place_and_the_base_model_does_not(start):
    with start("--max-loras", 2) as server:
        expected = answer(server, "c")
        with occupied(server, model="a"), post(server, "b", ENDLESS) as second:
            wait_for_load(server, 2)
            with post(server, "c", SHORT) as third:
                wait_for_load(server, 2, waiting=1)
                assert in_use(server) == ("2", "a,b", "c")
                answer(server, server.model)
                second.close()
                assert third.read_json()[1]["choices"] == expected
        wait_for_load(server, 0)
        assert in_use(server) == ("2", "", "")


def test_a_busy_adapter_cannot_starve_another(start):
    with start() as server, occupied(server, model="a") as first:
        answer(server, "a")  # While nobody waits, it may join.
        with post(server, "b", SHORT) as other:
            wait_for_load(server, 1, waiting=1)
            with post(server, "a", ENDLESS):
                wait_for_load(server, 1, waiting=2)
                first.close()
                assert other.read_json()[0] == 200
                wait_for_load(server, 1)


def test_a_waiting_request_keeps_the_adapter_that_it_asked_for(start, adapters):
    with start() as server, contextlib.ExitStack() as stack:
        expected = [answer(server, name) for name in "bc"]
        with occupied(server, model="a"):
            waiting = [stack.enter_context(post(server, name, SHORT)) for name in "bc"]
            wait_for_load(server, 1, waiting=2)
            load_adapter(server, "b", adapters["a"], load_inplace=True)
            assert unload_adapter(server, "c").ok
        assert [one.read_json()[1]["choices"] for one in waiting] == expected


def test_streams_go_on_unchanged_while_their_adapters_are_replaced(start, adapters, tmp_path):
    def events(stream, count):
        lines = (line for line in stream if line.strip())
        return [json.loads(next(lines).removeprefix(b"data: "))["choices"][0] for _ in range(count)]

    def logprobs(choices):
        return [value for choice in choices for value in choice["logprobs"]["token_logprobs"]]

    body = SHORT | ENDLESS | {"stream": True}
    with start("--max-loras", 2) as server:
        models = ["a", "b", server.model]
        with contextlib.ExitStack() as stack:
            connections = [stack.enter_context(post(server, model, body)) for model in models]
            streams = [stack.enter_context(one.read_stream()) for one in connections]
            wait_for_load(server, 3)
            load_adapter(server, "a", adapters["c"], load_inplace=True)
            assert unload_adapter(server, "b").ok
            assert post_adapter(server, "bad", tmp_path).status_code == 400
            load_adapter(server, "was a", adapters["a"])
            load_adapter(server, "was b", adapters["b"])
            # Enough to pass all that the three had made by now.
            count = int(metric(server, "generation_tokens_total")) // 2 + 5
            seen = [logprobs(events(stream, count))[:count] for stream in streams]
        for model, actual in zip(["was a", "was b", server.model], seen, strict=True):
            alone = server.call(
                PATH, **body | {"model": model, "max_tokens": count, "stream": False}
            )
            assert actual == logprobs(alone["choices"])


def test_a_name_that_keeps_changing_always_means_one_adapter_or_the_other(start, adapters):
    with start("--max-loras", 2) as server, ThreadPoolExecutor(4) as pool:
        either = [answer(server, name) for name in "bc"]

        def replace_and_ask(turn):
            load_adapter(server, "a", adapters["bc"[turn % 2]], load_inplace=True)
            return answer(server, "a")

        assert all(one in either for one in pool.map(replace_and_ask, range(24)))


@pytest.mark.parametrize(("resident", "status"), [(1, 500), (4, 200)])
def test_an_overwritten_file_is_never_served(start, adapters, tmp_path, resident, status):
    folder = shutil.copytree(adapters["a"], tmp_path / "draft")
    with start("--max-cpu-loras", resident, draft=folder) as server:
        expected = answer(server, "draft")
        answer(server, "b")  # It takes the only room, if there is no other.
        shutil.copyfile(adapters["c"] / TENSORS, folder / TENSORS)
        response = server.post(PATH, SHORT | {"model": "draft"})
        assert response.status_code == status
        assert "has changed" in response.text or response.json()["choices"] == expected
        answer(server, "b")

        shutil.copyfile(adapters["a"] / TENSORS, folder / TENSORS)
        assert answer(server, "draft") == expected


def test_an_evicted_adapter_outlives_its_folder(start, adapters, tmp_path):
    folder = shutil.copytree(adapters["b"], tmp_path / "draft")
    with start(draft=folder) as server:
        shutil.rmtree(folder)
        assert answer(server, "draft") == answer(server, "b")
