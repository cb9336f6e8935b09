"""Writes the API's arguments as the body of a request to the server."""

import dataclasses
import json
import os
from typing import Any

from isoline import _native
from isoline._pictures import url_of
from isoline.inputs import Conversation, PromptType
from isoline.sampling_params import SamplingParams

Body = dict[str, Any]
OWN_FIELDS = {"detokenize", "spaces_between_special_tokens", "output_kind", "guided_decoding"}
PROMPT_KEYS = {"prompt", "prompt_token_ids", "mm_processor_kwargs", "cache_salt"}


def to_json(value: object) -> str:
    def plain(other: Any) -> object:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if dataclasses.is_dataclass(other) and not isinstance(other, type):
            return dataclasses.asdict(other)
        if hasattr(other, "tolist"):
            return other.tolist()
        if type(other).__name__ == "dtype":
            return str(other).removeprefix("torch.")
        raise TypeError(f"a value of type {type(other).__name__} cannot be given to the engine")

    return json.dumps(value, default=plain, allow_nan=False)


def sampling_fields(params: SamplingParams, chat: bool) -> Body:
    body = {name: value for name, value in vars(params).items() if name not in OWN_FIELDS}
    body["structured_outputs"] = params.structured_outputs or params.guided_decoding
    if chat:
        body |= {"logprobs": params.logprobs is not None, "top_logprobs": params.logprobs}
    return body


def prompt_fields(prompt: PromptType, session: _native.Session) -> Body:
    if not isinstance(prompt, dict):
        return {"prompt": prompt}
    given: Body = dict(prompt)
    data = given.pop("multi_modal_data", None) or {}
    if unknown := given.keys() - PROMPT_KEYS | data.keys() - {"image", "video"}:
        raise ValueError(f"a prompt cannot have {', '.join(sorted(unknown))}")
    if "prompt_token_ids" in given:
        given["prompt"] = [int(token) for token in given.pop("prompt_token_ids")]
        if data:
            given["prompt"] = session.decode(given["prompt"], False)
    for kind, pictures in data.items():
        is_many = isinstance(pictures, list) or (
            kind == "image" and getattr(pictures, "ndim", 0) == 4
        )
        given[f"{kind}s"] = [url_of(each, kind) for each in (pictures if is_many else [pictures])]
    return given


def chat_fields(messages: Conversation, **options: Any) -> Body:
    def part_of(part: Any) -> Any:
        for key, kind in ("image_pil", "image"), ("image", "image"), ("video", "video"):
            if isinstance(part, dict) and key in part:
                return {"type": kind, kind: url_of(part[key], kind)}
        return part

    def message_of(message: Any) -> Any:
        if not isinstance(message, dict) or not isinstance(message.get("content"), list):
            return message
        return message | {"content": [part_of(part) for part in message["content"]]}

    # The template shows the tools, and nothing parses or constrains the calls.
    choice = "none" if options.get("tools") else None
    return {"messages": [message_of(each) for each in messages], "tool_choice": choice, **options}
