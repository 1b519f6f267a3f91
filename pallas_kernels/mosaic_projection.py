"""A few tokens' product with a matrix in Mosaic, with the norm before it and the gate or residual after it.

Reading the matrix takes nearly all the time, so a thread block asks for its first tiles and prepares the tokens while
they come. Like the grouped matmul, it computes the transposed product. Where the matrix has too few columns to
occupy the GPU, a cluster of blocks shares its depth, and the first of them adds up their sums.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.jax_versions import store_untiled
from transom.pallas_kernels.mosaic_ring import swizzled
from transom.pallas_kernels.mosaic_rows import WARPS, spread
from transom.pallas_kernels.projection import MOST_TOKENS, Gate, Projection, ProjectionTiles
from transom.pallas_kernels.storage import FP8, scales_for, to_stored


class _Memory(NamedTuple):
    tokens: Any  # [MOST_TOKENS, depth of the block]
    tiles: Any  # [stages, parts, ...]
    filled: Any  # A barrier for each stage.
    shares: Any  # [splits, parts, columns, MOST_TOKENS], for a cluster.
    shared: Any  # Their barrier.
    sums: Any  # [parts, columns, MOST_TOKENS]
    token_scales: Any  # [MOST_TOKENS], for FP8.


@functools.partial(jax.jit, static_argnames=("eps", "offset", "gate", "tiles"))
def mosaic_projection(
    operands: Projection, *, eps: float, offset: float, gate: Gate | None, tiles: ProjectionTiles
) -> jax.Array:
    """Pallas cannot batch a cluster, so `jax.vmap` gets a loop."""
    with jax.enable_x64(False):  # Mosaic indexes in 32 bits.
        return jax.custom_batching.sequential_vmap(functools.partial(_launch, eps, offset, gate, tiles))(operands)


def _launch(eps: float, offset: float, gate: Gate | None, tiles: ProjectionTiles, operands: Projection) -> jax.Array:
    (rows, inner), dtype, parts = operands.x.shape, operands.weight.dtype, 2 if gate else 1
    outer, split = operands.weight.size // (inner * parts), tiles.splits > 1
    tile = (tiles.columns, tiles.depth) if dtype == FP8 else (tiles.depth, tiles.columns)
    sums = parts, tiles.columns, MOST_TOKENS
    memory = _Memory(
        tokens=swizzled((MOST_TOKENS, inner // tiles.splits), dtype),
        tiles=swizzled((tiles.stages, parts, *tile), dtype),
        filled=plgpu.Barrier(num_arrivals=parts, num_barriers=tiles.stages),
        shares=swizzled((tiles.splits, *sums), np.dtype(np.float32)) if split else None,
        shared=plgpu.Barrier(num_arrivals=tiles.splits * parts) if split else None,
        sums=plgpu.SMEM(sums, jnp.float32),
        token_scales=plgpu.SMEM((MOST_TOKENS,), jnp.float32) if dtype == FP8 else None,
    )
    return plgpu.kernel(
        functools.partial(_kernel, eps=eps, offset=offset, gate=gate, tiles=tiles),
        out_type=jax.ShapeDtypeStruct((rows, outer), operands.x.dtype),
        scratch_types=[memory],
        grid=(outer // tiles.columns,),
        grid_names=("block",),
        **({"cluster": (tiles.splits,), "cluster_names": ("split",)} if split else {}),
        kernel_name="transom_projection",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(operands)


def _kernel(
    refs: Projection, out: Any, memory: _Memory, *, eps: float, offset: float, gate: Gate | None, tiles: ProjectionTiles
) -> None:
    fp8, parts, share = refs.weight.dtype == FP8, memory.tiles.shape[1], memory.tokens.shape[1]
    split, steps = lax.axis_index("split") if tiles.splits > 1 else 0, share // tiles.depth
    block = lax.axis_index("block")
    columns = [pl.ds(block * tiles.columns + part * out.shape[1], tiles.columns) for part in range(parts)]

    def fetch(step: Any) -> None:
        stage, depths = lax.rem(step, tiles.stages), pl.ds(split * share + step * tiles.depth, tiles.depth)
        for part, some in enumerate(columns):
            source = refs.weight.at[some, depths] if fp8 else refs.weight.at[depths, some]
            plgpu.copy_gmem_to_smem(source, memory.tiles.at[stage, part], memory.filled.at[stage])

    def multiply(step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        stage = lax.rem(step, tiles.stages)
        tokens = memory.tokens.at[:, pl.ds(pl.multiple_of(step * tiles.depth, tiles.depth), tiles.depth)]

        def product(*accumulators: Any) -> list[jax.Array]:
            for part, accumulator in enumerate(accumulators):
                tile = memory.tiles.at[stage, part]
                plgpu.wgmma(accumulator, tile if fp8 else tile.transpose((1, 0)), tokens.transpose((1, 0)))
            return [accumulator[...] for accumulator in accumulators]

        plgpu.barrier_wait(memory.filled.at[stage])
        # Each step starts from zero, since wgmma keeps a sum of FP8 products in few bits.
        products = pl.run_scoped(product, *[plgpu.ACC(sums[0].shape, jnp.float32)] * parts)
        pl.when(step + tiles.stages < steps)(lambda: fetch(step + tiles.stages))
        return [total + each for total, each in zip(sums, products, strict=True)]

    pl.loop(0, tiles.stages)(fetch)
    _stage_tokens(refs, memory, split * share, eps, offset)
    shape, layout = (len(out), tiles.columns), _by_column(tiles.columns, widest=1)
    scales, biases = ([_load(ref, some, layout) for some in columns] for ref in (refs.scales, refs.bias))
    residual = _load(refs.residual, columns[0], layout)
    zeros = plgpu.layout_cast(jnp.zeros((tiles.columns, MOST_TOKENS), jnp.float32), plgpu.Layout.WGMMA)
    sums = lax.fori_loop(0, steps, multiply, [zeros] * parts)
    if tiles.splits > 1:
        _send(sums, memory, split)

    def finish(part: int, total: jax.Array) -> jax.Array:
        store_untiled(memory.sums.at[part], total)
        read = 1 if len(out) == 1 else MOST_TOKENS  # Mosaic slices one row from a ref, and more from registers.
        y = plgpu.load(memory.sums.at[part, :, :read].transpose((1, 0)), layout=layout, optimized=False)[: len(out)]
        if fp8:
            own = plgpu.load(memory.token_scales.at[: len(out)], layout=layout.reduce(1), optimized=False)
            y *= spread(own, 0, shape, layout) * spread(scales[part], 1, shape, layout)
        return y if refs.bias is None else y + spread(biases[part], 1, shape, layout)

    @pl.when(split == 0)
    def _() -> None:
        y, *gated = (finish(*each) for each in enumerate(_collect(memory) if tiles.splits > 1 else sums))
        y = gate(y) * gated[0] if gate else y
        store_untiled(out.at[:, columns[0]], (y if residual is None else y + residual).astype(out.dtype))


def _send(sums: list[jax.Array], memory: _Memory, split: jax.Array) -> None:
    for part, total in enumerate(sums):
        target = memory.shares.at[split, part]
        plgpu.async_store_smem(total, target, memory.shared, cluster_idx=0, cluster_dim="split", optimized=False)


def _collect(memory: _Memory) -> list[jax.Array]:
    def load(split: int, part: int) -> jax.Array:
        return plgpu.load(memory.shares.at[split, part], layout=plgpu.Layout.WGMMA, optimized=False)

    plgpu.barrier_wait(memory.shared)
    splits, parts = memory.shares.shape[:2]
    return [functools.reduce(jnp.add, (load(split, part) for split in range(splits))) for part in range(parts)]


def _load(ref: Any, columns: Any, layout: Any) -> Any:
    """In float32, from a matrix, a single row or None."""
    if ref is None:
        return None
    layout = layout if ref.ndim == 2 else layout.reduce(0)
    return plgpu.load(ref.at[..., columns], layout=layout, optimized=False).astype(jnp.float32)


def _by_column(width: int, *, widest: int) -> Any:
    """Each thread has some columns of every row, in vectors of at most `widest`."""
    vector = math.gcd(width // 32, widest)
    warps = math.gcd(width // (32 * vector), WARPS)
    tiling = ((1, warps * 32 * vector), *[(32 * vector,)] * (warps > 1), (vector,))
    warp_dims = (plgpu.Replicated(WARPS // warps),) * (warps < WARPS) + (-3,) * (warps > 1)
    return plgpu.Layout.TILED(plgpu.Tiling(tiling), warp_dims, (-2,), -1)


def _stage_tokens(refs: Projection, memory: _Memory, first: Any, eps: float, offset: float) -> None:
    """Normalises and rounds the tokens, and leaves this block's columns of them, from `first` on, for wgmma."""
    (rows, inner), share = refs.x.shape, memory.tokens.shape[1]
    layout, everything, own = _by_column(share, widest=8), pl.ds(0, inner), pl.ds(first, share)

    def gained(columns: Any) -> jax.Array:
        x, gain = (_load(ref, columns, layout) for ref in (refs.x, refs.gain))
        return x if gain is None else x * spread(gain + offset, 1, x.shape, layout)

    def by_row(factors: jax.Array) -> jax.Array:
        return spread(factors, 0, (rows, share), layout)

    x = gained(own)
    largest = None if refs.scales is None else abs(gained(everything)).max(axis=1)
    if refs.gain is not None:
        factors = lax.rsqrt(jnp.square(_load(refs.x, everything, layout)).sum(axis=1) / inner + eps)
        x = (x * by_row(factors)).astype(refs.x.dtype).astype(jnp.float32)
        largest = None if largest is None else (largest * factors).astype(refs.x.dtype).astype(jnp.float32)
    if largest is not None:
        _store_padded(memory.token_scales, scales := scales_for(largest, FP8), layout.reduce(1))
        x *= by_row(1 / scales)
    _store_padded(memory.tokens, to_stored(x, memory.tokens.dtype), layout)
    plgpu.commit_smem()


def _store_padded(ref: Any, rows: jax.Array, layout: Any) -> None:
    if missing := MOST_TOKENS - len(rows):
        rows = jnp.concatenate([rows, plgpu.layout_cast(jnp.zeros((missing, *rows.shape[1:]), rows.dtype), layout)])
    store_untiled(ref, rows)
