"""isoline in this process, with vLLM's Python API."""

from isoline._native import version as __version__
from isoline.engine.arg_utils import AsyncEngineArgs, EngineArgs
from isoline.engine.async_llm_engine import AsyncLLM, AsyncLLMEngine
from isoline.entrypoints.llm import LLM
from isoline.inputs import PromptType, TextPrompt, TokensPrompt
from isoline.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from isoline.sampling_params import SamplingParams

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "ScoringOutput",
    "ScoringRequestOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
