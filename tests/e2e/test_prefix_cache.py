"""Prompts reuse what others have computed, say how much, and get the bits of a cold run."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.prefixes import CHAT, COLD, FIELDS, cached_in, reused, token_source
from harness.program import Server
from harness.watching import metric
from harness.wire import stream


@pytest.fixture(scope="module")
def cold(tiny_checkpoint):
    with Server(tiny_checkpoint, COLD, "--threads", 1) as server:
        yield server


@pytest.fixture(scope="module")
def warm(tiny_checkpoint):
    with Server(tiny_checkpoint, "--threads", 1, env={"VLLM_SERVER_DEV_MODE": 1}) as server:
        yield server


@pytest.fixture
def tokens(request):
    """Makes tokens that no other test has sent."""
    return token_source(request.node.name)


@pytest.mark.parametrize(
    ("length", "count"), [(1, 0), (16, 0), (17, 16), (64, 48), (65, 64), (300, 288)]
)
def test_a_repeated_prompt_is_reused_up_to_its_last_token(warm, cold, tokens, length, count):
    prompt = tokens(length)
    assert [reused(warm, cold, prompt) for _ in range(3)] == [0, count, count]


@pytest.mark.sanitize
def test_prompts_that_branch_leave_each_other_intact(warm, cold, tokens):
    trunk = tokens(200)
    reused(warm, cold, trunk)
    branches = {shared: trunk[:shared] + [4] + tokens(40) for shared in (15, 16, 63, 64, 100, 130)}
    for shared, prompt in branches.items():
        assert reused(warm, cold, prompt) == shared // 16 * 16
    for prompt in [trunk, *branches.values()]:
        assert reused(warm, cold, prompt) == (len(prompt) - 1) // 16 * 16


def test_the_same_tokens_after_another_start_are_not_reused(warm, cold, tokens):
    first, second, middle = tokens(64), tokens(64), tokens(70)
    reused(warm, cold, first + middle)
    reused(warm, cold, second + [4])
    assert reused(warm, cold, second + middle) == 64
    assert reused(warm, cold, middle) == 0


def test_a_salt_keeps_its_prefixes_apart(warm, cold, tokens):
    prompt = tokens(90)
    salts = ["a", None, "b", "a", None]
    assert [reused(warm, cold, prompt, cache_salt=salt) for salt in salts] == [0, 0, 0, 80, 80]


def test_prompt_logprobs_fill_the_cache_but_do_not_read_it(warm, cold, tokens):
    prompt = tokens(90)
    assert [reused(warm, cold, prompt, prompt_logprobs=k) for k in (1, 1, None)] == [0, 0, 80]


def test_a_reply_is_reused_by_the_next_turn(warm, cold, tokens):
    history = []
    for _ in range(4):
        known = max(0, len(history) - 1)  # Nothing has followed the last token yet.
        history += tokens(21)
        assert reused(warm, cold, history, max_tokens=30) == known // 16 * 16
        history += cold.complete(history, **FIELDS | {"max_tokens": 30})["token_ids"]


def test_chats_share_their_system_prompt_streamed_or_not(warm, cold):
    def body(question):
        system = {"role": "system", "content": "Be brief, be kind. " * 10}
        return {"messages": [system, {"role": "user", "content": question}], **FIELDS} | {
            "logprobs": True
        }

    first, second = (warm.call(CHAT, **body(question)) for question in "AB")
    assert second["choices"] == cold.call(CHAT, **body("B"))["choices"]
    pairs = zip(first["prompt_token_ids"], second["prompt_token_ids"], strict=True)
    shared = [one == other for one, other in pairs].index(False)
    last = stream(warm, CHAT, **body("C"), stream_options={"include_usage": True})[-1]
    assert cached_in(second) == cached_in(last) == shared // 16 * 16 > 64


@pytest.mark.sanitize
def test_prompts_of_one_request_compute_their_prefix_once(warm, cold, tokens):
    prefix = tokens(480)
    assert reused(warm, cold, [[*prefix, i, i] for i in range(8)]) == 7 * 480


@pytest.mark.sanitize
def test_requests_that_arrive_together_compute_their_prefix_once(warm, cold, tokens):
    prefix = tokens(480)
    with ThreadPoolExecutor(8) as pool:
        counts = pool.map(lambda i: reused(warm, cold, [*prefix, i, i]), range(8))
        assert sorted(counts) == [0] + [480] * 7


def test_samples_share_their_prompt_which_counts_once(warm, cold, tokens):
    before = metric(warm, "prefix_cache_hits_total")
    assert reused(warm, cold, tokens(100), n=4) == 0
    assert metric(warm, "prefix_cache_hits_total") - before == 3 * 96


@pytest.mark.parametrize(("size", "count"), [(1, 203), (8, 200), (32, 192), (128, 128)])
def test_block_size_is_the_unit_of_reuse(tiny_checkpoint, cold, tokens, size, count):
    prefix = tokens(203)
    with Server(tiny_checkpoint, "--block-size", size) as warm:
        assert [reused(warm, cold, [*prefix, end, end]) for end in (3, 4)] == [0, count]


@pytest.mark.parametrize(
    "flags", ["--device reference", "--kv-cache-dtype fp8", "--max-num-batched-tokens 7"]
)
def test_each_kind_of_cache_is_reused(tiny_checkpoint, tokens, flags):
    prefix = tokens(85)
    with (
        Server(tiny_checkpoint, *flags.split()) as warm,
        Server(tiny_checkpoint, *flags.split(), COLD) as cold,
    ):
        assert [reused(warm, cold, [*prefix, end]) for end in (3, 4, 3)] == [0, 80, 80]


def test_the_prefix_that_was_used_longest_ago_goes_first(tiny_checkpoint, cold, tokens):
    a, b, c = tokens(100), tokens(100), tokens(100)
    with Server(tiny_checkpoint, "--num-gpu-blocks-override", 320 // 16) as warm:
        counts = [reused(warm, cold, prompt) for prompt in (a, b, a, c, a, b)]
    assert counts[:5] == [0, 0, 96, 0, 96]
    assert counts[5] < 96


@pytest.mark.sanitize
@pytest.mark.parametrize("block_size", [1, 16])
def test_sharing_under_preemption_changes_nothing(tiny_checkpoint, cold, tokens, block_size):
    trunk = tokens(150)
    prompts = [trunk[:shared] + tokens(3) for shared in (150, 20, 70, 150, 128, 0, 40, 100)]
    flags = ["--block-size", block_size, "--num-gpu-blocks-override", 384 // block_size]
    with Server(tiny_checkpoint, *flags, "--max-num-batched-tokens", 50) as warm:
        assert reused(warm, cold, prompts, n=2, max_tokens=90) > 0
        assert metric(warm, "num_preemptions_total") > 0
        assert metric(warm, "kv_cache_usage_perc") == 0


def test_the_cache_can_be_emptied_in_development_mode_only(warm, cold, tokens):
    prompt = tokens(90)
    reused(warm, cold, prompt)
    assert warm.request("POST", "/reset_prefix_cache").status_code == 200
    assert [reused(warm, cold, prompt) for _ in range(2)] == [0, 80]
    assert cold.request("POST", "/reset_prefix_cache").status_code == 404
