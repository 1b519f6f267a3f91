"""Which backend serves an attention call, and why."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from transom.pallas_kernels.jax_versions import MOSAIC_MIN_JAX, has_mosaic
from transom.pallas_kernels.tiles import WGMMA_ROWS

BACKENDS = ("auto", "mosaic", "xla")
MOSAIC_HEAD_DIMS = (64, 128, 256)
MOSAIC_PAGE_SIZES = (16, 32, 64, 128)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """The static facts of an attention call that decide its backend."""

    dtype: np.dtype
    kv_dtype: np.dtype
    head_dim: int
    page_size: int
    group: int  # Query heads per KV head.
    decode: bool  # One query per sequence.


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: Literal["mosaic", "xla"]
    reason: str


def default_device() -> Any:
    """The device on which JAX puts new arrays."""
    configured = jax.config.jax_default_device  # type: ignore[attr-defined]
    if configured is None or isinstance(configured, str):
        return jax.local_devices(backend=configured)[0]
    return configured


def host_device() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return jax.local_devices()[0]


def device_obstacle(device: Any) -> str | None:
    """Why no Mosaic kernel can run on `device`, or None."""
    if getattr(device, "compute_capability", None) != "9.0":
        return f"the Mosaic kernel needs a Hopper GPU (H100 or H200), and the device is {device.device_kind}"
    if not has_mosaic():
        needed = ".".join(map(str, MOSAIC_MIN_JAX))
        return f"the Mosaic kernel needs JAX {needed} or newer (so Python 3.12), and this is JAX {jax.__version__}"
    return None


def _problem_obstacle(problem: Problem) -> str | None:
    if not problem.decode:
        return "the Mosaic kernel takes one query per sequence, and cu_q_lens was given"
    if problem.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the Mosaic kernel takes bfloat16 or float16, not {problem.dtype}"
    if problem.kv_dtype != problem.dtype:
        return f"the Mosaic kernel needs pages of the queries' dtype {problem.dtype}, not {problem.kv_dtype}"
    if problem.head_dim not in MOSAIC_HEAD_DIMS:
        return f"the Mosaic kernel takes head sizes {MOSAIC_HEAD_DIMS}, not {problem.head_dim}"
    if problem.page_size not in MOSAIC_PAGE_SIZES:
        return f"the Mosaic kernel takes page sizes {MOSAIC_PAGE_SIZES}, not {problem.page_size}"
    if problem.group > WGMMA_ROWS:
        return f"the Mosaic kernel takes at most {WGMMA_ROWS} query heads per KV head, not {problem.group}"
    return None


def choose_backend(requested: str, problem: Problem, device: Any) -> Choice:
    """Resolves `requested`. A backend that was asked for by name is returned or refused, never swapped."""
    if requested not in BACKENDS:
        raise ValueError(f"unknown attention backend {requested!r}: choose from {', '.join(BACKENDS)}")
    if requested == "xla":
        return Choice("xla", "asked for by name")
    obstacle = device_obstacle(device) or _problem_obstacle(problem)
    if obstacle is None:
        return Choice("mosaic", f"supported on {device.device_kind}")
    if requested == "mosaic":
        raise ValueError(f'attention backend "mosaic" cannot run: {obstacle}')
    return Choice("xla", obstacle)
