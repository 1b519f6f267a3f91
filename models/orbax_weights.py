"""Weights in an orbax tree whose paths are those of Transom's leaves.

orbax takes a second to import, so it is imported on use.
"""

import collections
import math
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from transom.models.weights import check_shapes, leaf_name, parameters
from transom.pallas_kernels.dispatch import default_device

_TREE_MARKER = "_METADATA"


def find_tree(folder: Path) -> Path | None:
    """The orbax tree in `folder`: the folder itself, or the one item of a checkpoint manager's step."""
    if (folder / _TREE_MARKER).is_file():
        return folder
    items = sorted(marker.parent for marker in folder.glob(f"*/{_TREE_MARKER}"))
    if len(items) > 1:
        raise ValueError(f"{folder} holds several orbax trees ({', '.join(item.name for item in items)}): name one")
    return items[0] if items else None


def write_tree(path: Path, arrays: Mapping[str, jax.Array]) -> None:
    import orbax.checkpoint as ocp

    tree = traverse_util.unflatten_dict(dict(arrays), sep=".")
    # orbax cannot be stopped midway: its writers would carry on into a folder that is being removed.
    # In a thread of its own it finishes first, and only then does a Ctrl-C reach the caller.
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer, ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(checkpointer.save, path.absolute(), tree).result()
        except ValueError as error:  # How tensorstore reports a failed write.
            raise OSError(f"the weights could not be written under {path.parents[1]}: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    # tensorstore's messages run to pages, with the system's own error somewhere inside.
    errno = re.search(r"os_error_code='(\d+)'", str(error))
    return os.strerror(int(errno[1])) if errno else " ".join(str(error).split())[:200]


def _stored_shape(leaf: Any) -> tuple[int, ...]:
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return (jax.eval_shape(jax.random.key_data, leaf) if is_key else leaf).shape


class OrbaxWeights:
    def __init__(self, path: Path) -> None:
        import orbax.checkpoint as ocp

        self._path = path.absolute()
        self._checkpointer = ocp.Checkpointer(ocp.StandardCheckpointHandler())
        try:
            self._tree = self._checkpointer.metadata(self._path).item_metadata.tree
            leaves = jax.tree.leaves_with_path(self._tree)
            self._shapes = {leaf_name(key): tuple(leaf.shape) for key, leaf in leaves}
            sizes: collections.Counter[np.dtype] = collections.Counter()
            for _, leaf in leaves:
                sizes[np.dtype(leaf.dtype)] += math.prod(leaf.shape)
            self.dtype = sizes.most_common(1)[0][0]
        except Exception as error:  # orbax and tensorstore raise many kinds.
            raise self._damaged(error) from error

    def read(self, model: Any) -> dict[str, jax.Array]:
        wanted = parameters(model)
        check_shapes(self._path, {name: _stored_shape(leaf) for name, leaf in wanted.items()}, self._shapes)
        # Without a sharding, orbax would look for the devices that saved the tree.
        sharding = jax.sharding.make_single_device_sharding(default_device())
        target = jax.tree.map_with_path(lambda key, _: wanted[leaf_name(key)].update(sharding=sharding), self._tree)
        try:
            restored = self._checkpointer.restore(self._path, target)
        except jax.errors.JaxRuntimeError:  # Such as running out of memory, which is not the files' fault.
            raise
        except Exception as error:
            raise self._damaged(error) from error
        return {leaf_name(key): array for key, array in jax.tree.leaves_with_path(restored)}

    def _damaged(self, error: BaseException) -> ValueError:
        return ValueError(f"the orbax tree {self._path} is incomplete or corrupt: {_cause(error)}")
