"""Whatever one request holds, others are served. Steps are counted here, and nothing is timed."""

import contextlib
import signal

import pytest

from harness import wire
from harness.program import PATIENCE, Server, wait_until
from harness.steering import save_endless_model
from harness.text import HELLO
from harness.watching import ENDLESS, metric, wait_for_load

pytestmark = pytest.mark.sanitize

PATH = "/v1/completions"
SHORT = {"prompt": [6, 7], "max_tokens": 3, "ignore_eos": True, "seed": 0, "logprobs": 1}
# Every split of the text so far is another parse, so each mask takes many steps.
TANGLED = 'root ::= part+\npart ::= [a-z ] | part part | "(" part ")" | part part part'


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    model = save_endless_model(tmp_path_factory.mktemp("endless"))
    return lambda *flags: Server(model, "--load-format", "dummy", "--threads", 1, *flags)


def post(server, body, path=PATH):
    return wire.Connection(server, wire.request(path, body))


@pytest.mark.parametrize(
    ("body", "flags"),
    [
        ({"prompt": [5] * 1_000_000}, []),
        ({"prompt": [5] * 1_000_000, "prompt_logprobs": 0}, []),
        ({"prompt": [5] * 1_000_000}, ["--long-prefill-token-threshold", 16]),
        ({"n": 1024, "stream": True}, ["--max-num-seqs", 4]),
        ({"prompt": [[token] for token in range(300)], "stream": True}, ["--max-num-seqs", 4]),
    ],
    ids=["long prompt", "its logprobs", "with a threshold", "many choices", "many prompts"],
)
def test_a_short_request_passes_one_that_would_take_hours(endless, body, flags):
    with endless(*flags) as server:
        alone = server.call(PATH, **SHORT)["choices"]
        with post(server, ENDLESS | body):
            wait_until(lambda: metric(server, "num_requests_running") > 0)
            assert server.call(PATH, **SHORT)["choices"] == alone
            assert metric(server, "num_requests_running") > 0


def test_choices_that_gave_way_get_the_same_answers(endless):
    many = SHORT | {"n": 4, "max_tokens": 1500}
    with endless("--max-num-seqs", 4) as server, post(server, many) as connection:
        wait_for_load(server, 4)
        server.call(PATH, **SHORT)
        assert metric(server, "num_preemptions_total") == 1
        assert connection.read_json()[1]["choices"] == server.call(PATH, **many)["choices"]


def test_replies_share_one_budget_of_memory(endless):
    large = ENDLESS | {"max_tokens": 1_000_000}  # Of 64 bytes each.
    with endless("--reply-memory-bytes", "150M") as server:
        with post(server, large), post(server, large):
            wait_for_load(server, 2)
            response = server.post(PATH, large)
            assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
            server.call(PATH, **SHORT)
        wait_for_load(server, 0)
        with post(server, large), post(server, large):
            wait_for_load(server, 2)


def test_slow_masks_give_the_same_answer_whatever_goes_on_beside_them(tiny_checkpoint):
    body = {"prompt": "the the the", "guided_grammar": TANGLED, "n": 3, "seed": 0, "logprobs": 1}
    body |= {"min_tokens": 30, "max_tokens": 30}
    with Server(tiny_checkpoint, "--max-num-seqs", 1, "--no-enable-prefix-caching") as server:
        expected = server.call(PATH, **body)["choices"]
    assert all(set(choice["text"]) <= set("abcdefghijklmnopqrstuvwxyz ()") for choice in expected)
    crowded = ["--max-model-len", 128, "--num-gpu-blocks-override", 16]
    with Server(tiny_checkpoint, *crowded) as server, contextlib.ExitStack() as stack:
        replies = [stack.enter_context(post(server, body)) for _ in range(2)]
        server.call(PATH, **SHORT | {"max_tokens": 120})
        with post(server, body):  # It leaves while its masks are being made.
            server.call(PATH, **SHORT)
        assert [reply.read_json()[1]["choices"] for reply in replies] == [expected] * 2


SLOW_TEMPLATE = "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}"


def test_work_that_is_cut_short_by_a_signal_gets_a_status(tiny_checkpoint):
    """Left to run, each would end in a 400 for its number of steps."""
    body = {"messages": HELLO, "chat_template": SLOW_TEMPLATE}
    with (
        Server(tiny_checkpoint, "--trust-request-chat-template") as server,
        contextlib.ExitStack() as stack,
    ):
        clients = [stack.enter_context(post(server, body, "/tokenize")) for _ in range(40)]
        assert server.get("/health").status_code == 200
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 0
        assert clients[-1].read_json()[0] == 503
