"""A recurrent state is reused from snapshots, and gives the bits of a cold run."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from harness.adapters import base_model, lora_flags, save_adapter
from harness.checkpoints import CHATML, save_checkpoint, tiny_tokenizer
from harness.prefixes import CHAT, COLD, FIELDS, PATH, cached_in, reused, same_reply, token_source
from harness.program import Server, wait_until
from harness.watching import metric, occupied, wait_for_load

STATE = 128  # The tokens whose keys and values take as much of the cache as one state does.
# As in Qwen3.5's template, the marker ends a prompt and is left out of the history.
THINKING = CHATML.replace("assistant\n", "assistant\n<think>\n\n</think>\n\n")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_checkpoint(folder, "qwen3_5_moe_text", max_position_embeddings=2**18)
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = THINKING
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def flags(hybrid, tmp_path_factory):
    """Its adapters change the last layer's state, and no key or value."""
    folder, targets = tmp_path_factory.mktemp("adapters"), ["2.linear_attn.in_proj_qkv"]
    adapters = {
        name: save_adapter(folder / name, hybrid, seed, target_modules=targets)
        for seed, name in enumerate("ab")
    }
    return ("--threads", 1, *lora_flags(adapters))


@pytest.fixture(scope="module")
def cold(hybrid, flags):
    with Server(hybrid, COLD, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def warm(hybrid, flags):
    with Server(hybrid, *flags, env={"VLLM_SERVER_DEV_MODE": 1}) as server:
        yield server


@pytest.fixture
def tokens(request):
    """Makes tokens that no other test has sent."""
    return token_source(request.node.name)


def holding(size, hybrid, *flags):
    """A server whose cache would hold this many tokens, were there no states."""
    return Server(hybrid, "--num-gpu-blocks-override", size // 16, "--threads", 2, *flags)


def with_reply(cold, prompt, **fields):
    return prompt + cold.complete(prompt, **FIELDS | fields)["token_ids"]


def test_the_next_turn_reuses_a_reply_that_is_kept_token_for_token(warm, cold, tokens):
    history = []
    for length in (500, 21, 12, 1):  # The second turn's reply ends a block.
        known = max(0, len(history) - 1)  # Nothing has followed the last token yet.
        history += tokens(length)
        count = 500 if length == 500 else 4
        assert reused(warm, cold, history, max_tokens=count) == known
        history = with_reply(cold, history, max_tokens=count)


def test_the_next_turn_reuses_a_prompt_whose_think_marker_it_drops(warm, cold):
    def ask(messages):
        return same_reply(warm, cold, CHAT, messages=messages, logprobs=True, top_logprobs=3)

    ends = set()
    for extra in range(16):
        messages = [{"role": "user", "content": chr(ord("A") + extra) * (975 + extra)}]
        first = ask(messages)
        messages += [
            {"role": "assistant", "content": first["choices"][0]["message"]["content"]},
            {"role": "user", "content": "Why?"},
        ]
        second, prompt = ask(messages), first["prompt_token_ids"]
        assert second["prompt_token_ids"][: len(prompt)] != prompt
        assert cached_in(second) >= 0.9 * first["usage"]["total_tokens"] > 0.9 * 990
        print(f"reused {cached_in(second)} of {first['usage']['total_tokens']}")
        ends.add(len(prompt) % 16)
    assert len(ends) == 16  # So the marker has lain across every boundary.


# Only the second request shows where prompts branch. Until then there is the first one's end.
@pytest.mark.parametrize(("suffix", "second"), [(2, 464), (20, 480), (200, 0)])
def test_requests_in_turn_share_their_prefix(warm, cold, tokens, suffix, second):
    prefix = tokens(480)
    counts = [reused(warm, cold, [*prefix, i, *tokens(suffix - 1)]) for i in range(6)]
    assert counts == [0, second, 480, 480, 480, 480]


@pytest.mark.parametrize("suffix", [2, 200])
def test_prompts_of_one_request_compute_their_prefix_once(warm, cold, tokens, suffix):
    prefix = tokens(480)
    assert reused(warm, cold, [[*prefix, i, *tokens(suffix - 1)] for i in range(8)]) == 7 * 480


@pytest.mark.parametrize(("suffix", "least"), [(2, 7 * 464), (200, 6 * 480)])
def test_requests_that_arrive_together_share_their_prefix(warm, cold, tokens, suffix, least):
    prefix = tokens(480)
    prompts = [[*prefix, i, *tokens(suffix - 1)] for i in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda prompt: reused(warm, cold, prompt), prompts)) >= least


@pytest.mark.parametrize(
    ("length", "counts"), [(1, [0, 0]), (17, [0, 16]), (100, [80, 96]), (140, [128, 128])]
)
def test_a_repeated_question_gets_the_same_reply(warm, cold, tokens, length, counts):
    prompt = tokens(length)
    assert [reused(warm, cold, prompt) for _ in range(3)] == [0, *counts]


def test_the_same_tokens_after_another_start_do_not_get_its_state(warm, cold, tokens):
    first, second, middle = tokens(64), tokens(64), tokens(28)
    reused(warm, cold, first + middle)
    reused(warm, cold, second + middle[:17] + [4] * 30)
    assert reused(warm, cold, second + middle) == 0
    assert reused(warm, cold, first + middle) == 80


def test_samples_share_their_prompt(warm, cold, tokens):
    before = metric(warm, "prefix_cache_hits_total")
    assert reused(warm, cold, tokens(100), n=4) == 0
    assert metric(warm, "prefix_cache_hits_total") - before == 3 * 96


@pytest.mark.parametrize("field", ["cache_salt", "model"])
def test_salts_and_adapters_share_nothing(warm, cold, tokens, field):
    prompt = tokens(90)
    scopes = [{field: "a"}, {}, {field: "b"}] * 2
    assert [reused(warm, cold, prompt, **scope) for scope in scopes] == [0, 0, 0, 80, 80, 80]


def test_a_reset_forgets_the_snapshots(warm, cold, tokens):
    prompt = tokens(90)
    reused(warm, cold, prompt)
    assert warm.request("POST", "/reset_prefix_cache").status_code == 200
    assert [reused(warm, cold, prompt) for _ in range(2)] == [0, 80]


@pytest.mark.parametrize("more", [0, 200_000], ids=["in decode", "in prefill"])
def test_a_cancelled_request_holds_no_block(warm, cold, tokens, more):
    prompt = tokens(90)
    reused(warm, cold, prompt)
    with occupied(warm, prompt=prompt + tokens(more)):
        wait_until(lambda: metric(warm, "kv_cache_usage_perc") > 0)
    wait_for_load(warm, 0)
    assert metric(warm, "kv_cache_usage_perc") == 0
    assert reused(warm, cold, prompt) == 80


@pytest.mark.parametrize(
    "flags", ["--device reference", "--kv-cache-dtype fp8", "--max-num-batched-tokens 7"]
)
def test_each_kind_of_cache_is_reused(hybrid, tokens, flags):
    prefix = tokens(85)
    arguments = (hybrid, "--threads", 1, *flags.split())
    with Server(*arguments) as warm, Server(*arguments, COLD) as cold:
        assert [reused(warm, cold, [*prefix, end]) for end in (3, 4, 3)] == [0, 64, 80]


def test_without_room_for_a_copy_a_snapshot_is_taken_over(hybrid, cold, tokens):
    prompt = tokens(150)
    history = with_reply(cold, prompt)
    with holding(192 + STATE, hybrid) as warm:
        assert warm.get("/v1/models").json()["data"][0]["max_model_len"] == 192
        counts = [reused(warm, cold, one) for one in (prompt, [*history, 3], [*history, 4])]
    assert counts == [0, len(history) - 1, 0]


def test_the_snapshot_that_was_used_longest_ago_goes_first(hybrid, cold, tokens):
    a, b, c = tokens(40), tokens(40), tokens(40)
    with holding(2 * (64 + 2 * STATE), hybrid) as warm:  # Each leaves a block and two states.
        counts = [reused(warm, cold, prompt) for prompt in (a, b, a, c, a, b)]
    assert counts == [0, 0, 32, 0, 32, 0]


@pytest.mark.parametrize("size", [384, pytest.param(576, marks=pytest.mark.sanitize)])
def test_conversations_that_branch_in_a_small_cache_change_nothing(hybrid, cold, tokens, size):
    generator, known, total = random.Random(size), [tokens(100)], 0
    with holding(size, hybrid, "--max-num-batched-tokens", 50) as warm:
        for _ in range(25):
            earlier = generator.choice(known[-3:])
            kept = len(earlier) if len(earlier) < 200 and generator.random() < 0.6 else 70
            prompt = earlier[:kept] + tokens(generator.randrange(1, 30))
            reply = same_reply(warm, cold, PATH, prompt=prompt, n=generator.choice([1, 1, 2]))
            known.append(prompt + reply["choices"][-1]["token_ids"])
            total += cached_in(reply)
        assert total > 0
        assert metric(warm, "kv_cache_usage_perc") == 0


@pytest.mark.parametrize("caching", ["--enable-prefix-caching", COLD])
def test_preemption_changes_nothing(hybrid, cold, tokens, caching):
    trunk = tokens(150)
    prompts = [trunk[:shared] + tokens(3) for shared in (150, 20, 70, 150, 128, 0, 40, 100)]
    with holding(384 + 3 * STATE, hybrid, caching, "--max-num-batched-tokens", 50) as warm:
        count = reused(warm, cold, prompts, n=2, max_tokens=90)
        assert count == 0 or caching != COLD
        assert metric(warm, "num_preemptions_total") > 0
        assert metric(warm, "kv_cache_usage_perc") == 0


def test_embeddings_reuse_a_prefix_too(hybrid, tokens):
    prefix = tokens(90)
    inputs = [prefix + ending for ending in ([], [3], [4, 5], [])]
    arguments = (hybrid, "--runner", "pooling", "--dtype", "float32", "--threads", 1)
    with Server(*arguments) as warm, Server(*arguments, COLD) as cold:
        actual, expected = (
            [server.call("/v1/embeddings", input=one)["data"][0]["embedding"] for one in inputs]
            for server in (warm, cold)
        )
        assert metric(warm, "prefix_cache_hits_total") == 90 + 90 + 80
    assert actual == expected
    with torch.no_grad():
        last = base_model(hybrid).model(torch.tensor([inputs[2]])).last_hidden_state[0, -1]
    np.testing.assert_allclose(actual[2], last / last.norm(), atol=1e-5)
