"""LLM inference in JAX, with Pallas paged attention."""

from transom.engine.llm import LLM
from transom.engine.outputs import CompletionOutput, RequestOutput
from transom.engine.sampling_params import SamplingParams
from transom.models import load, save

__version__ = "0.1.0"
__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams", "__version__", "load", "save"]
