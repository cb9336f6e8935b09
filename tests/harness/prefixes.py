"""Learns how much of a prompt a server reused, and holds its reply to that of a cold one."""

import random

PATH, CHAT = "/v1/completions", "/v1/chat/completions"
COLD = "--no-enable-prefix-caching"
# Exact logprobs of a sampled reply show any change in the cache.
FIELDS = {"temperature": 1, "seed": 1, "max_tokens": 6, "ignore_eos": True, "logprobs": 3}
FIELDS |= {"return_token_ids": True}


def token_source(seed):
    generator = random.Random(seed)
    return lambda count: generator.choices(range(5, 300), k=count)


def cached_in(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def same_reply(warm, cold, path, **body):
    actual = warm.call(path, **FIELDS | body)
    expected = cold.call(path, **FIELDS | body | {"kv_transfer_params": None})
    assert actual["choices"] == expected["choices"]
    assert cached_in(expected) == 0
    return actual


def reused(warm, cold, prompt, **fields):
    """How many tokens came from the cache, once the reply is known to be that of a cold run."""
    return cached_in(same_reply(warm, cold, PATH, prompt=prompt, **fields))
