"""Streams a chat from whichever server answers, and goes on with the next if that one dies."""

import itertools
import secrets
import sys
import time
from collections.abc import Iterator
from typing import Any

import httpx
import openai
from openai.types.chat import ChatCompletionChunk

LOST = (openai.APIConnectionError, openai.InternalServerError, httpx.TransportError)


def stream_chat(clients: list[openai.OpenAI], **request: Any) -> Iterator[ChatCompletionChunk]:
    request.setdefault("seed", secrets.randbits(52))
    extra = request.pop("extra_body", {}) | {"return_token_ids": True}
    received: list[int] = []
    fingerprints = set()
    for client in itertools.islice(itertools.cycle(clients), 100):
        try:
            for chunk in client.chat.completions.create(
                **request, stream=True, extra_body=extra | {"resume_token_ids": received}
            ):
                fingerprints.add(chunk.system_fingerprint)
                if len(fingerprints) > 1:
                    raise RuntimeError("the servers have different weights")
                received += chunk.choices[0].to_dict().get("token_ids", [])
                yield chunk
                if chunk.choices[0].finish_reason:
                    return
        except LOST:
            time.sleep(0.05)
        except openai.APIError as error:
            if str(error.code) != "503":  # A server that shuts down says so inside the stream.
                raise
    raise RuntimeError("no server finished the reply")


if __name__ == "__main__":
    servers = [openai.OpenAI(base_url=f"{url}/v1", api_key="none") for url in sys.argv[1:]]
    question = [{"role": "user", "content": "What is the capital of France?"}]
    for part in stream_chat(servers, model="", messages=question, max_tokens=64, temperature=0):
        print(part.choices[0].delta.content or "", end="", flush=True)
    print()
