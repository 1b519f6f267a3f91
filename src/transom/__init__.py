"""LLM inference in JAX, with Pallas paged attention."""

from transom.engine.in_jit import Generation, generate
from transom.engine.llm import LLM
from transom.engine.outputs import CompletionDelta, CompletionOutput, RequestOutput
from transom.engine.sampling_params import SamplingParams
from transom.models import load, save

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionDelta",
    "CompletionOutput",
    "Generation",
    "RequestOutput",
    "SamplingParams",
    "__version__",
    "generate",
    "load",
    "save",
]
