from typing import Any, NotRequired, TypedDict


class _Extras(TypedDict):
    multi_modal_data: NotRequired[dict[str, Any] | None]
    mm_processor_kwargs: NotRequired[dict[str, Any] | None]
    cache_salt: NotRequired[str]


class TextPrompt(_Extras):
    prompt: str


class TokensPrompt(_Extras):
    prompt_token_ids: list[int]


PromptType = str | list[int] | TextPrompt | TokensPrompt
Conversation = list[dict[str, Any]]
