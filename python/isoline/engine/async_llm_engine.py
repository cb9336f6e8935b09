import asyncio
import itertools
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from isoline import _native
from isoline._bodies import prompt_fields, sampling_fields
from isoline._request import Request, provide_adapter
from isoline.engine.arg_utils import EngineArgs
from isoline.inputs import PromptType
from isoline.lora.request import LoRARequest
from isoline.outputs import RequestOutput
from isoline.sampling_params import RequestOutputKind, SamplingParams
from isoline.tokenizer import Tokenizer


@dataclass
class _Stream:
    request_id: str
    letters: list["_native.Letter"] = field(default_factory=list)
    aborted: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class AsyncLLM:
    """A model that streams to any number of tasks of one event loop."""

    def __init__(self, model: Any, **keywords: Any) -> None:
        self._session: _native.Session | None = EngineArgs(model, **keywords).load()
        self._inbox = _native.make_inbox()
        self._streams: dict[int, _Stream] = {}
        self._tags = itertools.count()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields as tokens come. Closing the generator, or cancelling its task, ends the work."""
        session, tag, stream = self._open_session(), next(self._tags), _Stream(request_id)

        def submit() -> Request:
            if lora_request:
                provide_adapter(session, lora_request)
            body = prompt_fields(prompt, session) | sampling_fields(sampling_params, chat=False)
            body["priority"] = priority
            return Request(session, self._inbox, tag, body, sampling_params, lora_request)

        loop, kind, request = asyncio.get_running_loop(), sampling_params.output_kind, None
        self._streams[tag] = stream
        loop.add_reader(self._inbox, self._sort_letters)
        try:
            request = await asyncio.to_thread(submit)
            request.output.request_id = request_id
            while not request.output.finished:
                await stream.changed.wait()
                stream.changed.clear()
                for letter in stream.letters:
                    request.add(letter)
                stream.letters.clear()
                if stream.aborted:
                    request.cancel()
                if request.output.finished or kind != RequestOutputKind.FINAL_ONLY:
                    yield request.snapshot(consume=kind == RequestOutputKind.DELTA)
        finally:
            if request:
                request.cancel()
            del self._streams[tag]
            if not self._streams:
                loop.remove_reader(self._inbox)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        self._abort({request_id} if isinstance(request_id, str) else set(request_id))

    async def reset_prefix_cache(self) -> bool:
        self._open_session().reset_prefix_cache()
        return True

    def get_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._open_session)

    def shutdown(self) -> None:
        """Aborts what is in flight. The memory is freed once those streams have ended."""
        self._abort({stream.request_id for stream in self._streams.values()})
        self._session = None

    def _abort(self, request_ids: set[str]) -> None:
        for stream in self._streams.values():
            if stream.request_id in request_ids:
                stream.aborted = True
                stream.changed.set()

    def _open_session(self) -> _native.Session:
        if self._session is None:
            raise RuntimeError("the engine has been shut down")
        return self._session

    def _sort_letters(self) -> None:
        for letter in self._inbox.take():
            if stream := self._streams.get(letter["tag"]):
                stream.letters.append(letter)
                stream.changed.set()


AsyncLLMEngine = AsyncLLM
