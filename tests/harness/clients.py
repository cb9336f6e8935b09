"""The openai and anthropic clients' own types, and replies that are held to them."""

import types
import typing

import anthropic
import pydantic
import typing_extensions
from openai.types.responses import Response, ResponseStreamEvent

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def members(hint):
    """The alternatives in a type. Those of a Literal are its values."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return members(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [member for argument in arguments for member in members(argument)]
    return list(arguments) if origin is typing.Literal else [hint]


def kinds_of(union):
    """Every word in a union, and every value that its objects allow as their `type`."""
    kinds = set()
    for member in members(union):
        if typing_extensions.is_typeddict(member):
            kinds.update(members(typing_extensions.get_type_hints(member)["type"]))
        else:
            kinds.add(member)
    return kinds - {type(None)}


def by_type(*objects):
    return {each["type"]: each for each in objects}


def messages_of(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages


def without_ids(item):
    return {key: value for key, value in item.items() if key not in ("id", "call_id")}


def checked_events(stream):
    """As plain values, once they have the client's types and add up to the last one's items."""
    events = [event.to_dict() for event in stream]
    for number, event in enumerate(events):
        assert EVENT.validate_python(event, strict=True).sequence_number == number
    output = events[-1]["response"]["output"]
    assert {event.get("output_index") for event in events} == {None, *range(len(output))}
    for index, item in enumerate(output):
        added, *inner, done = (event for event in events if event.get("output_index") == index)
        assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert all(event["item_id"] == item["id"] for event in inner)
        if inner:
            text = item["content"][0]["text"] if "content" in item else item.get("input")
            assert "".join(event.get("delta", "") for event in inner) == item.get("arguments", text)
    return events


def output_of(client, **request):
    """A response's items as plain values, once a stream has given the same."""
    request = {"max_output_tokens": 200, "extra_body": {"seed": 0}, **request}
    whole = client.responses.create(**request).to_dict()
    Response.model_validate(whole, strict=True)
    with client.responses.stream(**{"model": whole["model"], **request}) as stream:
        stream.until_done()  # The client's helper must be able to follow it.
    streamed = checked_events(client.responses.create(**request, stream=True))[-1]["response"]
    assert list(map(without_ids, streamed["output"])) == list(map(without_ids, whole["output"]))
    return whole["output"]
