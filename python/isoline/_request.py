"""One request in flight, and the output that its updates add up to."""

import dataclasses
import os

from isoline import _native
from isoline._bodies import Body, to_json
from isoline.lora.request import LoRARequest
from isoline.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from isoline.sampling_params import SamplingParams


def provide_adapter(session: _native.Session, lora: LoRARequest) -> None:
    path = os.fspath(lora.lora_path)
    session.provide_adapter(lora.lora_name, path if path.strip() else "", lora.load_inplace)


class Request:
    def __init__(
        self,
        session: _native.Session,
        inbox: _native.Inbox,
        tag: int,
        body: Body,
        params: SamplingParams,
        lora: LoRARequest | None,
    ) -> None:
        self._session = session
        self._decodes = params.detokenize and session.has_tokenizer()
        self._ticket = session.submit(
            to_json(body | {"model": lora and lora.lora_name}), inbox, tag
        )
        self.embedding: list[float] = []
        prompt = body.get("prompt") if isinstance(body.get("prompt"), str) else None
        self.output = RequestOutput(
            request_id=str(tag),
            prompt=session.decode(self._ticket.prompt, False) if "messages" in body else prompt,
            prompt_token_ids=self._ticket.prompt,
            prompt_logprobs=None if params.prompt_logprobs is None else [None],
            outputs=[CompletionOutput(index, lora_request=lora) for index in range(params.n)],
            finished=False,
            lora_request=lora,
        )
        if params.logprobs is not None:
            for choice in self.output.outputs:
                choice.logprobs, choice.cumulative_logprob = [], 0.0

    def cancel(self) -> None:
        self._ticket.cancel()
        for choice in self.output.outputs:
            choice.finish_reason = choice.finish_reason or "abort"
        self.output.finished = True

    def add(self, letter: "_native.Letter") -> None:
        finish, output = letter.get("finish"), self.output
        if finish in ("refused", "error"):
            raise (ValueError if finish == "refused" else RuntimeError)(letter["detail"])
        choice = output.outputs[letter["choice"]]
        choice.finish_reason, choice.stop_reason = finish, letter.get("detail")
        choice.text += letter["text"] if self._decodes else ""
        if "token" in letter:
            choice.token_ids.append(letter["token"])
        if choice.logprobs is not None and "logprobs" in letter:
            choice.logprobs.append(self._logprobs(letter["logprobs"]))
            choice.cumulative_logprob = (choice.cumulative_logprob or 0) + letter["logprobs"][0][1]
        if choice.index == 0:
            output.num_cached_tokens = letter["cached_tokens"]
            if output.prompt_logprobs is not None:
                output.prompt_logprobs += map(self._logprobs, letter["prompt_logprobs"])
        self.embedding = letter.get("embedding", [])
        output.finished = all(each.finished() for each in output.outputs)

    def snapshot(self, consume: bool) -> RequestOutput:
        """A copy of the output. With `consume`, the next will hold only what comes after it."""
        copies = []
        for choice in self.output.outputs:
            logprobs = None if choice.logprobs is None else list(choice.logprobs)
            copies.append(
                dataclasses.replace(choice, token_ids=list(choice.token_ids), logprobs=logprobs)
            )
            if consume:
                choice.text, choice.token_ids = "", []
                choice.logprobs = None if logprobs is None else []
        return dataclasses.replace(self.output, outputs=copies)

    def _logprobs(self, entries: "_native.Entries") -> Logprobs:
        def text_of(token: int) -> str | None:
            return self._session.decode([token], False) if self._decodes else None

        return {token: Logprob(logprob, rank, text_of(token)) for token, logprob, rank in entries}
