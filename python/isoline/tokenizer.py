import json
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from isoline import _native
from isoline._bodies import chat_fields, to_json
from isoline.inputs import Conversation


class Tokenizer:
    """The engine's tokenizer, with the usual methods of transformers'. It needs its engine."""

    def __init__(self, open_session: Callable[[], _native.Session]) -> None:
        self._open_session = weakref.WeakMethod(open_session)
        named: dict[str, str] = json.loads(self._session.named_tokens())
        self.bos_token, self.eos_token = named.get("bos_token"), named.get("eos_token")
        self.pad_token = named.get("pad_token")
        self.bos_token_id, self.eos_token_id, self.pad_token_id = (
            None if name is None else self._session.find_token(name)
            for name in (self.bos_token, self.eos_token, self.pad_token)
        )

    def __len__(self) -> int:
        return self._session.tokenizer_size()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._session.encode(text, add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        tokens = token_ids if isinstance(token_ids, Iterable) else [token_ids]
        return self._session.decode([int(token) for token in tokens], skip_special_tokens)

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        name_of = self._session.token_name
        return [name_of(each) for each in ids] if isinstance(ids, Iterable) else name_of(ids)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        find = self._session.find_token
        return find(tokens) if isinstance(tokens, str) else [find(each) for each in tokens]

    def apply_chat_template(
        self,
        conversation: Conversation,
        tools: list[dict[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> Any:
        """Gives a list of token ids, or without `tokenize` a text."""
        body = chat_fields(
            conversation,
            tools=tools,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=variables,
        )
        text = self._session.render(to_json(body))
        return self.encode(text, add_special_tokens=False) if tokenize else text

    @property
    def _session(self) -> _native.Session:
        if (open_session := self._open_session()) is None:
            raise RuntimeError("the tokenizer's engine has been deleted")
        return open_session()
