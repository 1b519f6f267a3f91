"""The tile sizes of each attention backend: the defaults, the tuned ones, and the candidates that the autotuner times.

The field names of the three classes are part of the tuning cache's format.
"""

import dataclasses
import functools
import itertools

import jax

from transom.pallas_kernels.attention.problem import Problem
from transom.pallas_kernels.formats import value_dtype
from transom.pallas_kernels.mosaic.hardware import MMA_ROWS, MMA_TILE, WARPS, WGMMA_ROWS
from transom.pallas_kernels.paged import WIDE_HEAD
from transom.pallas_kernels.target import Target
from transom.pallas_kernels.tuning.autotune import recall

_MAX_SPLITS = 128
_SHARED_MEMORY = 226 * 1024  # What Hopper gives a block, less the barriers.
_LEAST_SHARED_MEMORY = 99 * 1024  # What the smallest card since Ampere gives a block.
_PORTABLE_BLOCKS = 2  # That an SM's registers hold at once, at 255 for each thread.
_PREFILL_ROWS = 512  # A ragged call with more rows of queries for each KV head is tiled as a prefill.


@dataclasses.dataclass(frozen=True)
class MosaicTiles:
    """The settings of the Hopper kernel."""

    size: int  # Keys per tile.
    stages: int  # Tiles of K and of V in shared memory at once.
    splits: int = 1  # Split-KV: a KV head's work is divided into this many shares. With 1, no block is split.
    warpgroups: int = 1  # Consumers. Each has WGMMA_ROWS rows of queries, and all read the same tiles.


@dataclasses.dataclass(frozen=True)
class PortableTiles:
    """The settings of the portable kernel."""

    size: int  # Keys per tile.
    rows: int  # Of a block of queries: 16, 32 or 64.
    splits: int = 1  # As for `MosaicTiles`.


@dataclasses.dataclass(frozen=True)
class XlaTiles:
    """The settings of the XLA backend."""

    size: int  # Keys per tile, rounded to whole pages or equal parts of one.
    queries: int  # Queries per block.
    lanes: int  # Blocks that go through the loop over keys together.


Tiles = MosaicTiles | PortableTiles | XlaTiles


def default_tiles(backend: str, problem: Problem, target: Target) -> Tiles:
    """Returns the tiles to use if none have been tuned."""
    if backend == "portable":
        return portable_tiles(problem, target)
    return _xla_tiles(problem, target.platform) if backend == "xla" else mosaic_tiles(problem, target.core_count)


def tuned_tiles(backend: str, problem: Problem, target: Target) -> Tiles:
    """Returns the tiles that were tuned for this problem, or else the default."""
    default = default_tiles(backend, problem, target)
    usable = functools.partial(is_usable, problem)
    return recall(tuning_key(backend, problem, target), type(default), usable) or default


def candidate_tiles(backend: str, problem: Problem, target: Target) -> list[Tiles]:
    """Returns the tiles that are worth timing, with the default first."""
    first = default_tiles(backend, problem, target)
    if isinstance(first, PortableTiles):
        return [first, *_other_portable_tiles(problem, first)]
    others = _other_xla_tiles(problem, first) if isinstance(first, XlaTiles) else _other_mosaic_tiles(problem, first)
    return [first, *others]


def is_usable(problem: Problem, tiles: Tiles) -> bool:
    """Returns whether the backend can run with these tiles, which may come from a cache file that was edited."""
    if isinstance(tiles, XlaTiles):
        return max(dataclasses.astuple(tiles)) <= 2**14
    if isinstance(tiles, PortableTiles):
        fits = portable_bytes(problem, tiles) <= _LEAST_SHARED_MEMORY and tiles.splits <= _MAX_SPLITS
        return fits and tiles.size in (32, 64, 128) and tiles.rows in _portable_rows(problem)
    if tiles.size not in (64, 128) or tiles.splits > _MAX_SPLITS or tiles.warpgroups > (2 if problem.ragged else 1):
        return False
    key_bytes = tiles.stages * (problem.head_dim * problem.kv_dtype.itemsize + (4 if problem.scaled else 0))
    if _dequantizes_in_smem(problem):
        key_bytes += 2 * problem.head_dim
    query_bytes = tiles.warpgroups * WGMMA_ROWS * row_width(problem.head_dim) * 2
    return 2 * tiles.size * key_bytes + query_bytes <= _SHARED_MEMORY  # Values take as much as keys.


def tuning_key(backend: str, problem: Problem, target: Target) -> str:
    """Returns the problem's key in the tuning cache, with sizes that vary by call rounded up to powers of two."""
    max_keys = min(problem.max_keys, 2**14)  # A wider table says no more about the lengths in it.
    tokens, seqs, keys = (1 << (n - 1).bit_length() for n in (problem.tokens, problem.seqs, max_keys))
    features = "".join(f" {name}" for name in ("scaled", "ragged", "tree", "biased") if getattr(problem, name))
    return (
        f"{target.device_kind}|jax {jax.__version__}|{backend} attention{features}|{problem.dtype} over "
        f"{value_dtype(problem.kv_dtype)}|heads {problem.kv_heads}x{problem.group}x{problem.head_dim}, "
        f"page {problem.page_size}, tokens {tokens}, seqs {seqs}, keys {keys}"
    )


def uses_mma(ragged: bool, group: int) -> bool:
    """Returns whether a block has so few rows that each warp multiplies them with `mma.sync`, rather than by wgmma."""
    return not ragged and group <= MMA_ROWS


def _dequantizes_in_smem(problem: Problem) -> bool:
    """Returns whether 8-bit tiles need a 16-bit copy in shared memory."""
    return problem.kv_dtype.itemsize == 1 and not uses_mma(problem.ragged, problem.group)


def row_width(head_dim: int) -> int:
    """Returns the padded width of a query in shared memory. TMA needs each row to begin at a multiple of 128 bytes."""
    return -(-head_dim // 64) * 64


def mosaic_tiles(problem: Problem, num_cores: int) -> MosaicTiles:
    """Returns the Hopper kernel's default tiles on a GPU with `num_cores` SMs."""
    width = row_width(problem.head_dim)
    rows = problem.tokens * problem.group
    size = 128 if width <= 128 else 64
    resident = max(num_cores // problem.kv_heads, 1)  # Query blocks that run at once, if each has an SM to itself.
    if problem.ragged and rows > (problem.seqs * WGMMA_ROWS if problem.tree else _PREFILL_ROWS):
        # Prefill is bound by arithmetic, and by L2 bandwidth unless two warpgroups share their tiles.
        blocks = -(-rows // (2 * WGMMA_ROWS))
        tiles = MosaicTiles(size, stages=2, warpgroups=2)
        if blocks > resident:
            return tiles
    else:
        blocks = max(problem.seqs, -(-rows // WGMMA_ROWS))
        if blocks <= resident or _dequantizes_in_smem(problem):
            tiles = MosaicTiles(size, stages=2 if width == 128 or uses_mma(problem.ragged, problem.group) else 3)
        else:  # Two smaller thread blocks share an SM and hide each other's latency.
            tiles = MosaicTiles(128 if width * problem.kv_dtype.itemsize <= 128 else 64, stages=2)
            resident *= 2
    return dataclasses.replace(tiles, splits=min(resident, blocks * -(-problem.max_keys // tiles.size), _MAX_SPLITS))


def invariant_tiles(problem: Problem) -> MosaicTiles:
    """Returns the Hopper kernel's batch-invariant tiles. Only their size and the splits decide any bit."""
    is_prefill = problem.ragged and not problem.tree and problem.tokens * problem.group > _PREFILL_ROWS
    if is_prefill:
        return MosaicTiles(size=64, stages=4 if problem.head_dim <= 128 else 2, warpgroups=2)
    return MosaicTiles(size=64, stages=2)


def _splits_around(splits: int) -> list[int]:
    """Returns this number of splits, its half and its double, as far as they are allowed."""
    return sorted({min(max(count, 1), _MAX_SPLITS) for count in (splits // 2, splits, splits * 2)})


def _other_mosaic_tiles(problem: Problem, first: MosaicTiles) -> list[Tiles]:
    if first.warpgroups > 1:
        grid = itertools.product((64, 128), (2, 3, 4), [first.splits], [2])
    else:
        grid = itertools.product((64, 128), (2, 3, 4), _splits_around(first.splits), [1])
    others = itertools.starmap(MosaicTiles, grid)
    return [tiles for tiles in others if tiles != first and is_usable(problem, tiles)]


def portable_tiles(problem: Problem, target: Target) -> PortableTiles:
    """Returns the portable kernel's default tiles, which keep its accumulator and the next tile in registers."""
    choices = _portable_rows(problem)
    is_prefill = problem.ragged and not problem.tree
    rows = choices[-1] if is_prefill or problem.tokens * problem.group > problem.seqs * choices[0] else choices[0]
    if problem.head_dim > 128 and 32 in choices:
        rows = min(rows, 32)
    # The next tile is all that a block has in flight, so a narrow head takes more keys if the registers allow.
    size = 128 if problem.head_dim <= 64 and rows == MMA_TILE else 64 if problem.head_dim <= 128 else 32
    tiles = PortableTiles(size, rows)
    blocks = problem.seqs if not is_prefill else -(-problem.tokens * problem.group // rows)
    resident = max(_PORTABLE_BLOCKS * target.core_count // problem.kv_heads, 1)
    if is_prefill and blocks > resident:
        return tiles
    return dataclasses.replace(tiles, splits=min(resident, blocks * -(-problem.max_keys // tiles.size), _MAX_SPLITS))


def portable_bytes(problem: Problem, tiles: PortableTiles) -> int:
    """Returns the shared memory of the portable kernel, with 4 KiB for Mosaic's reductions and alignment."""
    return 2 * ((tiles.rows + 2 * tiles.size) * problem.head_dim + tiles.rows * tiles.size) + 4096


def _portable_rows(problem: Problem) -> list[int]:
    """Returns the heights that hold a token's query heads, and whose warps can divide the head's columns in eights."""
    if problem.head_dim == WIDE_HEAD:  # More rows would not fit in registers.
        return [MMA_TILE]
    by_rows = (warps for warps in (1, 2, 4) if problem.head_dim % (WARPS // warps * MMA_ROWS) == 0)
    return [warps * MMA_TILE for warps in by_rows if warps * MMA_TILE >= problem.group]


def _other_portable_tiles(problem: Problem, first: PortableTiles) -> list[Tiles]:
    heights = _portable_rows(problem) if problem.ragged else [first.rows]
    grid = itertools.product((32, 64, 128), heights, _splits_around(first.splits))
    return [tiles for tiles in itertools.starmap(PortableTiles, grid) if tiles != first and is_usable(problem, tiles)]


def _xla_tiles(problem: Problem, platform: str) -> XlaTiles:
    """Returns XLA's defaults. Small tiles waste little work on a CPU. Large ones spare a GPU trips to the host."""
    if platform == "cpu":
        return XlaTiles(size=128, queries=32, lanes=2) if problem.ragged else XlaTiles(size=64, queries=1, lanes=8)
    return XlaTiles(size=512, queries=128, lanes=8) if problem.ragged else XlaTiles(size=1024, queries=1, lanes=32)


def _other_xla_tiles(problem: Problem, first: XlaTiles) -> list[Tiles]:
    """Returns the default with each setting halved and doubled in turn."""
    names = ("size", "lanes", "queries") if problem.ragged else ("size", "lanes")
    changes = itertools.product(names, (0.5, 2))
    return [dataclasses.replace(first, **{name: int(getattr(first, name) * by)}) for name, by in changes]
