"""The Mosaic kernel at chosen tile settings: lowered and interpreted on a CPU, and run on a GPU."""

import dataclasses
import functools

import jax
import pytest

from tests.pallas_kernels.cases import DECODE_CASES, Case
from transom.pallas_kernels.jax_versions import has_mosaic
from transom.pallas_kernels.tiles import DecodeTiles, decode_tiles

if not has_mosaic():
    pytest.skip("the Mosaic kernels need a newer JAX", allow_module_level=True)

from jax.experimental.pallas import mosaic_gpu as plgpu

from transom.pallas_kernels.mosaic_decode import mosaic_decode


def kernel_for(case, **changes):
    tiles = decode_tiles(
        num_heads=len(case.kv_lens) * case.kv_heads, head_dim=case.head_dim, max_keys=max(case.kv_lens), num_cores=8
    )
    options = case.options | {"scale": case.scale or case.head_dim**-0.5}
    return functools.partial(mosaic_decode, **options, tiles=dataclasses.replace(tiles, **changes))


def interpret(kernel, *arrays):
    if jax.__version_info__ < (0, 12):
        pytest.skip("this JAX cannot interpret a wgmma whose left operand is in registers")
    # The interpreter only prints a race, and keeps its verdict in a private module.
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        out = kernel(*arrays).block_until_ready()
    assert not gpu_callbacks.get_races().races_found
    return out


def run(kernel, *arrays):
    return kernel(*arrays)


@pytest.mark.parametrize("name", DECODE_CASES)
def test_lowers_for_cuda(name):
    case = DECODE_CASES[name]
    arrays, _ = case.build()
    lowered = jax.jit(kernel_for(case)).trace(*arrays).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


@pytest.mark.parametrize("name", DECODE_CASES)
def test_interpreted_matches_the_oracle(name):
    """The interpreter refuses a page id outside the pool, so this also shows that no dead page is loaded."""
    case = DECODE_CASES[name]
    arrays, expected = case.build()
    case.check(interpret(kernel_for(case), *arrays), expected)


@pytest.mark.parametrize("execute", [interpret, pytest.param(run, marks=pytest.mark.gpu)])
def test_each_call_uses_its_own_number_of_splits(execute):
    case = Case((63, 64, 65, 400), kv_heads=1)
    arrays, expected = case.build()
    for splits in (2, 5, 3, 4, 1):
        case.check(execute(kernel_for(case, size=64, stages=2, splits=splits), *arrays), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [16, 128])
def test_repeated_runs_of_a_full_card_agree_to_the_bit(page_size):
    case = Case(tuple(range(1, 1200, 9)), kv_heads=4, group=2, head_dim=128, page_size=page_size, window=900)
    arrays, expected = case.build()
    kernel = functools.partial(mosaic_decode, scale=128**-0.5, window=900, soft_cap=None, tiles=DecodeTiles(64, 3, 1))
    first = kernel(*arrays)
    case.check(first, expected)
    assert all((kernel(*arrays) == first).all() for _ in range(50))
