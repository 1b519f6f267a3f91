"""How each backend cuts attention into tiles, chosen from static shapes alone."""

import dataclasses
import math

WGMMA_ROWS = 64
_MAX_SPLITS = 32


@dataclasses.dataclass(frozen=True)
class DecodeTiles:
    """Settings of the Mosaic decode kernel."""

    size: int  # Keys per tile.
    stages: int  # Tiles of K and of V in shared memory at once.
    splits: int  # Blocks that share one sequence's tiles.


@dataclasses.dataclass(frozen=True)
class XlaTiles:
    """Settings of the XLA path."""

    size: int  # Keys per tile, rounded to whole pages.
    queries: int  # Consecutive queries of one sequence that meet a tile together: a block.
    lanes: int  # Blocks that advance together.


def decode_tiles(*, num_heads: int, head_dim: int, max_keys: int, num_cores: int) -> DecodeTiles:
    """Tiles for `num_heads` (sequence, KV head) pairs that each see at most `max_keys` keys."""
    if num_heads <= num_cores:
        # One block to a core, so it may fill the core's shared memory.
        size, stages = {64: (128, 3), 128: (128, 2), 256: (64, 3)}[head_dim]
        splits = min(num_cores // num_heads, math.ceil(max_keys / size), _MAX_SPLITS)
        return DecodeTiles(size=size, stages=stages, splits=max(1, splits))
    # Smaller blocks share a core and hide each other's waits. With only a few waves of them, the
    # longest sequences would finish alone, so those are halved.
    uneven = max_keys > 4096 and num_heads <= 4 * num_cores
    return DecodeTiles(size=128 if head_dim == 64 else 64, stages=2, splits=2 if uneven else 1)


def xla_tiles(platform: str, *, decode: bool) -> XlaTiles:
    """Small tiles waste little work on a CPU. Large ones spare a GPU round trips to the host."""
    if platform == "cpu":
        return XlaTiles(size=64, queries=1, lanes=8) if decode else XlaTiles(size=128, queries=32, lanes=2)
    return XlaTiles(size=1024, queries=1, lanes=32) if decode else XlaTiles(size=512, queries=128, lanes=8)
