"""Checks a portable kernel against its XLA twin before `"auto"` relies on it, since it runs on cards that we lack.

A verdict is a file in the cache folder: empty if the kernel was right, and otherwise with the reason.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from transom.pallas_kernels.target import Target
from transom.pallas_kernels.tuning.cache import cache_folder

_TOLERANCE = 0.04  # Of results that are near 1, and that each backend may have rounded to 16 bits on the way.

# Runs some calls for a layer. Yields a name for each, the kernel's results and XLA's.
Samples = Callable[[Any, Target], Iterator[tuple[str, Any, Any]]]


def checked(target: Target, device: Any, samples: Samples, layers: Iterable[Hashable]) -> Target:
    """Returns `target`, with every portable kernel turned off if one gets its `samples` for some layer wrong."""
    if target.backend != "auto" or target.batch_invariant or target.sm90_obstacle is None:
        return target
    for layer in layers:
        if failure := _verdict(samples, layer, target, device):
            reason = f"a portable kernel failed its check on {target.device_kind}: {failure}"
            return dataclasses.replace(target, portable_failure=reason)
    return target


@functools.cache
def _verdict(samples: Samples, layer: Hashable, target: Target, device: Any) -> str:
    source = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    name = hashlib.sha256(ascii((layer, target.device_kind, jax.__version__, source)).encode()).hexdigest()
    with contextlib.suppress(OSError, RuntimeError):  # The latter if the user has no home folder.
        return (cache_folder() / "checks" / name).read_text()
    # Another thread is outside the caller's trace and mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(_compare, samples, layer, target, device)
    if error := outcome.exception():  # It may be a lack of memory, so the next process tries again.
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    with contextlib.suppress(OSError, RuntimeError):
        path = cache_folder() / "checks" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(outcome.result())
        path.with_suffix(".partial").replace(path)
    return outcome.result()


def _compare(samples: Samples, layer: Hashable, target: Target, device: Any) -> str:
    """Returns how the kernel differs from XLA, or an empty string."""
    with jax.default_device(device), jax.enable_x64(False):
        for name, *results in samples(layer, target):
            found, expected = (
                np.concatenate([np.float32(x).ravel() for x in jax.tree.leaves(each)]) for each in results
            )
            if not (error := np.abs(found - expected).max()) <= _TOLERANCE:
                return f"{name} differs from XLA's by {error:.2g}"
    return ""
