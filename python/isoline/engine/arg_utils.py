import threading
from concurrent.futures import Future
from typing import Any

from isoline import _native
from isoline._bodies import to_json


class EngineArgs:
    """Any flag of `isoline serve`, with underscores for dashes and a dict for JSON."""

    def __init__(self, model: Any = None, **keywords: Any) -> None:
        vars(self).update({"model": model, "seed": 0}, **keywords)

    def load(self) -> _native.Session:
        # vLLM's way to say "none" is at times an empty value, and to say "the saved token", True.
        keywords = {
            name: value
            for name, value in vars(self).items()
            if not (isinstance(value, str | list | dict) and not value)
            and not (name == "hf_token" and isinstance(value, bool))
        }
        text = to_json(keywords)
        loaded: Future[_native.Session] = Future()

        def work() -> None:
            try:
                loaded.set_result(_native.load(text))
            except Exception as error:
                loaded.set_exception(error)

        # On a thread, so that Ctrl-C need not wait for a download.
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        thread.join()
        return loaded.result()


AsyncEngineArgs = EngineArgs
