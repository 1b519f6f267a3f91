"""The PyTorch peers: FlashInfer's and XQA's attention, timed in a CUDA graph."""

from collections.abc import Callable
from typing import Any

import flashinfer
import numpy as np
import torch
from timing import seconds_per_call

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
PAGE_SIZE = 64


def _ints(values: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(values), dtype=torch.int32, device="cuda")


def _workspace() -> torch.Tensor:
    return torch.zeros(512 * 2**20, dtype=torch.uint8, device="cuda")


def _ragged_table(table: np.ndarray, lens: np.ndarray) -> tuple[torch.Tensor, ...]:
    """Converts a page table to FlashInfer's form: row bounds, page ids, and the tokens in each last page."""
    counts = -(-lens // PAGE_SIZE)
    pages = table[np.arange(table.shape[1]) < counts[:, None]]
    return _ints(np.cumsum([0, *counts])), _ints(pages), _ints((lens - 1) % PAGE_SIZE + 1)


def flashinfer_attention(table: np.ndarray, lens: np.ndarray, heads: int, kv_heads: int, head_dim: int) -> Attend:
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), "HND", use_tensor_cores=True, backend="fa2")
    dtypes = {"q_data_type": torch.bfloat16, "kv_data_type": torch.bfloat16}
    wrapper.plan(*_ragged_table(table, lens), heads, kv_heads, head_dim, PAGE_SIZE, **dtypes)
    return lambda q, k, v: wrapper.run(q, (k, v))


def xqa_attention(table: np.ndarray, lens: np.ndarray, heads: int, kv_heads: int, head_dim: int) -> Attend:
    fixed = _workspace(), _ints(table), _ints(lens), table.shape[1] * PAGE_SIZE
    return lambda q, k, v: flashinfer.decode.xqa_batch_decode_with_kv_cache(
        q, (k, v), *fixed, bmm1_scale=head_dim**-0.5, kv_layout="HND"
    )


def graph_seconds(work: Callable[[], object], *, calls: int) -> float:
    """Returns the seconds per replay of `work` as a CUDA graph."""
    work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return seconds_per_call(graph.replay, lambda _: torch.cuda.synchronize(), calls=calls)
