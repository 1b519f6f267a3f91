"""Tensor parallelism over a mesh. Parameters get their shardings here, and XLA derives the activations' from those.

While a pass is traced, the tensor axes of JAX's current mesh are those that split it.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from transom.models.params import leaf_name
from transom.pallas_kernels.formats import FP8

Result = TypeVar("Result")
Axes = tuple[str, ...]

_TENSOR_NAMES = ("tensor", "tp", "model")
_DATA_NAMES = ("data", "dp", "fsdp", "batch")
# These take inputs that are already sharded, so each device multiplies its own and one all-reduce joins the results.
_ROW_PARALLEL = ("o_proj", "down_proj", "out_proj")
# These are too small to be worth a collective.
_REPLICATED = ("router", "gate", "shared_expert_gate", "conv1d", "in_proj_a", "in_proj_b", "in_proj_ba")


def check_mesh(mesh: object) -> None:
    """Raises unless the option `mesh` is None or a mesh with an axis."""
    if mesh is not None and not (isinstance(mesh, Mesh) and not mesh.empty):
        raise ValueError(f"mesh must be a jax.sharding.Mesh with at least one axis, got {mesh!r}")


def automatic(mesh: Mesh) -> Mesh:
    """Returns `mesh` with automatic axes, on which any reshape works."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def tensor_axes(mesh: Mesh | AbstractMesh) -> Axes:
    """Returns the tensor-parallel axes: those named so, or else the last axis, unless it is named as a data axis."""
    names = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    named = [name for name in names if name in _TENSOR_NAMES]
    return tuple(named or [name for name in names[-1:] if name not in _DATA_NAMES])


def data_axes(mesh: Mesh | AbstractMesh) -> Axes:
    """Returns the data-parallel axes, which are all the others."""
    return tuple(axis for axis in mesh.axis_names if axis not in (*tensor_axes(mesh), *mesh.manual_axes))


def span(mesh: Mesh | AbstractMesh, axes: Axes) -> int:
    """Returns the number of devices along `axes`."""
    return math.prod(mesh.shape[axis] for axis in axes)


def splitting() -> tuple[Axes, int]:
    """Returns the tensor-parallel axes of the pass being traced, and how many devices they span."""
    mesh = jax.sharding.get_abstract_mesh()
    return tensor_axes(mesh), span(mesh, tensor_axes(mesh))


def row_axes(batch: int) -> Axes:
    """Returns the axes of the training pass being traced over which its `batch` rows are split.

    They are those that divide it and are not named as tensor axes. A trainer's axis of any other name may hold data.
    """
    mesh = jax.sharding.get_abstract_mesh()
    axes: Axes = ()
    for axis in mesh.auto_axes:
        if axis not in _TENSOR_NAMES and batch % span(mesh, (*axes, axis)) == 0:
            axes = (*axes, axis)
    return axes


def token_axes(tokens: int) -> Axes:
    """Returns the axes of the pass being traced over which its tokens are split: the data axes, if they divide them."""
    mesh = jax.sharding.get_abstract_mesh()
    return () if tokens % span(mesh, data_axes(mesh)) else data_axes(mesh)


def weight_spec(weight: jax.Array, *, row_parallel: bool) -> PartitionSpec:
    """Returns the sharding of a linear layer's weight in the pass being traced."""
    return leaf_spec(f"{_ROW_PARALLEL[0] if row_parallel else 'up_proj'}.weight", weight, *splitting())


def leaf_spec(name: str, leaf: jax.Array | jax.ShapeDtypeStruct, axes: Axes, count: int) -> PartitionSpec:
    """Returns a parameter's sharding: along the first suitable axis that `count` divides, or else replicated."""
    path = ["", *name.split(".")]  # So that a top-level parameter has a parent too.
    module, field = path[-2:]
    last = leaf.ndim - 1
    if "experts" in path:  # Expert parallelism.
        return _shard_first(leaf.shape, [0], axes, count)
    if module == "lora" and field in ("a", "b"):
        # The matrix on the weight's sharded side is split as the weight is. The other is small, and is replicated.
        outputs = [1, last] if last == 3 else [last]
        split = {"a": [0]} if path[-3] in _ROW_PARALLEL else {"b": outputs}
        suitable = split.get(field, [])
    elif last < 1 or field in ("bias", "weight_scale") or any(part in _REPLICATED for part in path):
        suitable = []
    elif module in _ROW_PARALLEL or "embed" in module or field == "embedding":
        suitable = [0, last]
    else:
        suitable = [1, last, 0] if last == 3 else [last, 0]  # Four axes are attention's, with KV heads in the second.
    if leaf.dtype == FP8:  # Its first axis has moved to the end.
        suitable = [(axis - 1) % leaf.ndim for axis in suitable]
    return _shard_first(leaf.shape, suitable, axes, count)


def _shard_first(shape: tuple[int, ...], suitable: Iterable[int], axes: Axes, count: int) -> PartitionSpec:
    """Returns the spec that shards the first `suitable` axis that `count` divides, or else replicates."""
    axis = next((axis for axis in suitable if axes and axis < len(shape) and shape[axis] % count == 0), None)
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, axes)


def split_shapes(module: Result, mesh: Mesh, axes: Axes) -> Result:
    """Returns a copy of `module` that holds each leaf's shape, dtype and tensor-parallel sharding."""
    count = span(mesh, axes)

    def describe(path: jax.tree_util.KeyPath[Any], x: jax.Array | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, leaf_spec(leaf_name(path), x, axes, count))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map_with_path(describe, module)


def split_traced(modules: Result) -> Result:
    """Within a trace, constrains each leaf to its tensor-parallel sharding, whatever its sharding was."""
    axes, count = splitting()
    if not axes:
        return modules
    return jax.tree.map_with_path(
        lambda path, x: jax.lax.with_sharding_constraint(x, leaf_spec(leaf_name(path), x, axes, count)), modules
    )


def gathered(x: jax.Array) -> jax.Array:
    """Within a trace, all-gathers a product whose last axis the devices computed in parts."""
    axes, count = splitting()
    if not axes:
        return x
    # Asked only for a replicated result, XLA would gather the weight.
    parts = jax.lax.with_sharding_constraint(x, _shard_first(x.shape, [x.ndim - 1], axes, count))
    return jax.lax.with_sharding_constraint(parts, PartitionSpec())


def on_each_device(run: Callable[..., Result], in_specs: Any, out_specs: Any) -> Callable[..., Result]:
    """Within a trace, wraps `run` so that it sees one device's shards of its arguments, as a Pallas kernel must."""
    axes = jax.sharding.get_abstract_mesh().auto_axes
    if not axes:
        return run
    return jax.shard_map(run, in_specs=in_specs, out_specs=out_specs, axis_names=set(axes), check_vma=False)


def mesh_of(tree: Any) -> AbstractMesh:
    """Returns JAX's current mesh, or else that of the arrays, which may be traced. It is empty if there is neither."""
    current = jax.sharding.get_abstract_mesh()
    if not current.empty:
        return current
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return next((mesh for mesh in meshes if not mesh.empty), current)


def on_their_mesh(run: Callable[..., Result], *args: Any, out_spec: PartitionSpec) -> Result:
    """Calls `run` with `mesh_of(args)` current, and its explicit axes automatic. `out_spec` is for those."""
    mesh = mesh_of(args)
    if mesh.empty:
        return run(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        if AxisType.Explicit not in mesh.axis_types:
            return run(*args)
        return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=out_spec)(*args)


def staging_sharding(shape: tuple[int, ...], place: Any) -> Any:
    """Returns where to read a tensor that will become part of a leaf at `place`: sharded over the same devices."""
    if not isinstance(place, NamedSharding):
        return place
    mesh = place.mesh
    return NamedSharding(mesh, _shard_first(shape, range(len(shape)), mesh.axis_names, mesh.size))


def put(x: Any, place: Any) -> jax.Array:
    """Puts an array on a device or a sharding, always in the same way, so that new weights compile no new step."""
    spans_processes = isinstance(x, jax.Array) and not x.is_fully_addressable
    if spans_processes and getattr(place, "is_fully_addressable", True):
        x = jax.device_put(x, x.sharding.update(spec=PartitionSpec())).addressable_data(0)
    if isinstance(place, NamedSharding):
        if place.is_fully_addressable or spans_processes:
            return jax.device_put(x, place)
        # `device_put` would send every process's copy to all the others, to compare them.
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(put(jax.random.key_data(x), place), dtype=x.dtype)
        return jax.make_array_from_callback(x.shape, place, np.asarray(x).__getitem__)
    if not (isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed and x.sharding == place):
        x = jax.device_put(x, place)
    # An explicit mesh stays in the type of an array that has left it.
    return x if jax.typeof(x).sharding.mesh.empty else x.addressable_data(0)


def made_as(leaf: jax.ShapeDtypeStruct, make: Callable[[Any, tuple[int, ...]], jax.Array], inputs: Any) -> jax.Array:
    """Returns `make(inputs, shape)` with the leaf's shape and dtype, computed straight into its shards."""
    return _maker(make, leaf.shape, leaf.dtype, leaf.sharding)(inputs)


@functools.lru_cache(maxsize=64)  # Enough for a few models, so that updating their weights compiles nothing.
def _maker(
    make: Callable[..., jax.Array], shape: tuple[int, ...], dtype: np.dtype, sharding: Any
) -> jax.stages.Wrapped:
    return jax.jit(lambda inputs: make(inputs, shape).reshape(shape).astype(dtype), out_shardings=sharding)
