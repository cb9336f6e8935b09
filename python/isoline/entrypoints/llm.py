import itertools
import json
import math
import select
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from isoline import _native, metrics
from isoline._bodies import Body, chat_fields, prompt_fields, sampling_fields
from isoline._request import Request, provide_adapter
from isoline.engine.arg_utils import EngineArgs
from isoline.inputs import Conversation, PromptType
from isoline.lora.request import LoRARequest
from isoline.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from isoline.sampling_params import SamplingParams
from isoline.tokenizer import Tokenizer

T = TypeVar("T")
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
ProgressBar = bool | Callable[..., Any]


class LLM:
    """A model in this process. Its keywords are the flags of `isoline serve`.

    Calls from several threads are batched together.
    """

    def __init__(self, model: Any, **keywords: Any) -> None:
        self._arguments = EngineArgs(model, **keywords)
        self._session: _native.Session | None = self._arguments.load()
        self._tags = itertools.count()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: ProgressBar = True,
        lora_request: Adapters = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Body | None = None,
        mm_processor_kwargs: Body | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt. The outputs are in their order."""
        shared = _shared_fields(tokenization_kwargs, mm_processor_kwargs)
        bodies = [shared | prompt_fields(each, self._open_session()) for each in _listed(prompts)]
        requests = self._run(bodies, sampling_params, lora_request, priority, use_tqdm)
        return [request.output for request in requests]

    def chat(
        self,
        messages: Conversation | list[Conversation],
        sampling_params: Params = None,
        use_tqdm: ProgressBar = True,
        lora_request: Adapters = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Body | None = None,
        tokenization_kwargs: Body | None = None,
        mm_processor_kwargs: Body | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Answers each conversation. Reasoning and tool calls stay in the text."""
        if chat_template_content_format not in ("auto", "string", "openai"):
            raise ValueError("chat_template_content_format must be auto, string or openai")
        options = _shared_fields(tokenization_kwargs, mm_processor_kwargs) | {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }
        conversations: Any = messages if messages and isinstance(messages[0], list) else [messages]
        bodies = [chat_fields(each, **options) for each in conversations]
        requests = self._run(bodies, sampling_params, lora_request, priority, use_tqdm)
        return [request.output for request in requests]

    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: ProgressBar = True,
        lora_request: Adapters = None,
        tokenization_kwargs: Body | None = None,
    ) -> list[EmbeddingRequestOutput]:
        session, shared = self._open_session(), _shared_fields(tokenization_kwargs, None)
        if session.classifies():
            raise ValueError("this model is a classifier or a reranker; use classify or score")
        outputs = []
        for request in self._pool(prompts, shared, lora_request, use_tqdm):
            length = (math.hypot(*request.embedding) or 1) if session.normalizes() else 1
            embedding = EmbeddingOutput([value / length for value in request.embedding])
            outputs.append(EmbeddingRequestOutput(*_pooled_fields(request, embedding)))
        return outputs

    def classify(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: ProgressBar = True,
        lora_request: Adapters = None,
        tokenization_kwargs: Body | None = None,
    ) -> list[ClassificationRequestOutput]:
        if not self._open_session().classifies():
            raise ValueError("this model has no head for classification")
        shared = _shared_fields(tokenization_kwargs, None)
        return [
            ClassificationRequestOutput(
                *_pooled_fields(each, ClassificationOutput(self._scores_of(each)))
            )
            for each in self._pool(prompts, shared, lora_request, use_tqdm)
        ]

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        use_tqdm: ProgressBar = True,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Body | None = None,
    ) -> list[ScoringRequestOutput]:
        """One query against each document, or each query against its own."""
        session, shared = self._open_session(), _shared_fields(tokenization_kwargs, None)
        queries, documents = (
            [each] if isinstance(each, str) else each for each in (data_1, data_2)
        )
        if len(queries) not in (1, len(documents)):
            raise ValueError("there must be one query, or one for each document")
        if session.classifies():
            pairs = zip(itertools.cycle(queries), documents)
            bodies = [shared | {"text_1": query, "text_2": document} for query, document in pairs]
            scored = self._run(bodies, None, lora_request, None, use_tqdm)
            scores = [self._scores_of(each)[0] for each in scored]
        else:

            def embed(texts: Sequence[str], name: str) -> list[Request]:
                prompt = {"prompt_name": name} if session.has_prompt(name) else {}
                return self._pool(texts, shared | prompt, lora_request, use_tqdm)

            asked, scored = embed(queries, "query"), embed(documents, "document")
            scores = list(map(_cosine, itertools.cycle(asked), scored))
        return [
            ScoringRequestOutput(*_pooled_fields(request, ScoringOutput(score)))
            for request, score in zip(scored, scores, strict=True)
        ]

    def _pool(
        self,
        prompts: PromptType | Sequence[PromptType],
        shared: Body,
        adapters: Adapters,
        progress: ProgressBar,
    ) -> list[Request]:
        bodies = [shared | prompt_fields(each, self._open_session()) for each in _listed(prompts)]
        for body in bodies:
            if body.keys() & {"images", "videos"}:
                raise ValueError("a pooling model takes only text")
            body["input"] = body.pop("prompt", None)
        return self._run(bodies, None, adapters, None, progress)

    def _scores_of(self, request: Request) -> list[float]:
        session = self._open_session()
        return session.activate(request.embedding) if session.normalizes() else request.embedding

    def get_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._open_session)

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**json.loads(self._open_session().default_params()))

    def get_metrics(self) -> list[metrics.Metric]:
        return metrics.parse(self._open_session().metrics())

    def reset_prefix_cache(self) -> bool:
        self._open_session().reset_prefix_cache()
        return True

    def sleep(self, level: int = 1) -> None:
        """Frees the model and its cache, at any level."""
        self._session = None

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Loads it again."""
        self._session = self._session or self._arguments.load()

    def _open_session(self) -> _native.Session:
        if self._session is None:
            raise RuntimeError("the engine is asleep; call wake_up")
        return self._session

    def _run(
        self,
        bodies: list[Body],
        sampling_params: Params,
        lora_request: Adapters,
        priority: int | Sequence[int] | None,
        use_tqdm: ProgressBar,
    ) -> list[Request]:
        session, inbox, count = self._open_session(), _native.make_inbox(), len(bodies)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        params = _for_each(sampling_params, count, "sampling_params")
        adapters: list[LoRARequest | None] = _for_each(lora_request, count, "lora_request")
        priorities = _for_each(priority, count, "priority")
        for distinct in dict.fromkeys(filter(None, adapters)):
            provide_adapter(session, distinct)

        requests: dict[int, Request] = {}
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        try:
            for body, own, adapter, rank in zip(bodies, params, adapters, priorities, strict=True):
                body = sampling_fields(own, "messages" in body) | {"priority": rank} | body
                tag = next(self._tags)
                requests[tag] = Request(session, inbox, tag, body, own, adapter)
            with make_bar(total=count, desc="Processed prompts", disable=not use_tqdm) as bar:
                _wait_for(requests, inbox, bar)
        finally:
            for request in requests.values():
                request.cancel()
        return list(requests.values())


def _wait_for(requests: dict[int, Request], inbox: _native.Inbox, bar: Any) -> None:
    letters = select.poll()
    letters.register(inbox, select.POLLIN)
    unfinished, tokens = len(requests), 0
    while unfinished:
        letters.poll()
        finished = 0
        for letter in inbox.take():
            requests[letter["tag"]].add(letter)
            finished += requests[letter["tag"]].output.finished
            tokens += "token" in letter
        unfinished -= finished
        bar.set_postfix_str(f"{tokens} tokens", refresh=False)
        bar.update(finished)


def _listed(prompts: Any) -> list[Any]:
    is_one = isinstance(prompts, str | dict) or (len(prompts) > 0 and isinstance(prompts[0], int))
    return [prompts] if is_one else list(prompts)


def _for_each(given: T | Sequence[T], count: int, name: str) -> list[T]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries, for {count} prompts")
    return list(given)


def _shared_fields(tokenization: Body | None, processor: Body | None) -> Body:
    known = {"add_special_tokens", "truncate_prompt_tokens", "truncation_side"}
    if unknown := (tokenization or {}).keys() - known:
        raise ValueError(f"tokenization_kwargs cannot have {', '.join(sorted(unknown))}")
    return {"mm_processor_kwargs": processor, **(tokenization or {})}


def _pooled_fields(request: Request, pooled: T) -> tuple[str, T, list[int], int]:
    done = request.output
    return done.request_id, pooled, done.prompt_token_ids, done.num_cached_tokens or 0


def _cosine(a: Request, b: Request) -> float:
    product = math.fsum(x * y for x, y in zip(a.embedding, b.embedding, strict=True))
    return product / (math.hypot(*a.embedding) * math.hypot(*b.embedding) or 1)
