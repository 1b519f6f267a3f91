"""The portable kernels, compiled to machine code for the cards that we cannot run.

`CUDA_TOOLCHAIN` names a folder in which pip has installed JAX's CUDA plugin and ptxas, as `.ci/run` does.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pallas_kernels.attention.cases import CASES

TOOLCHAIN = os.environ.get("CUDA_TOOLCHAIN")
ROOT = Path(__file__).parents[2]
SOME = ["fp8", "prefill-head256"]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not TOOLCHAIN, reason="CUDA_TOOLCHAIN is not set")]


@pytest.mark.parametrize("capability", ["8.0", "8.6", "8.9", "10.0", "12.0"])
def test_ptxas_accepts_it_and_it_fits_the_least_shared_memory(capability):
    names = [*list(CASES)[::4], "multi-head", "everything"] if capability == "8.0" else SOME
    names = ["tree", *names[1:]] if capability == "8.6" else names
    names = [*names, "experts", "fp8-experts", "delta"]
    command = [sys.executable, "-m", "tests.support.cross_compile", capability, *names]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([TOOLCHAIN, *sys.path])}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    targets = re.findall(r"^\.target sm_(\d+)", done.stdout, re.MULTILINE)
    assert len(targets) >= len(names)
    assert set(targets) == {capability.replace(".", "")}
    assert "mma.sync" in done.stdout
    assert not re.findall(r"wgmma|tcgen05|cp\.async\.bulk|e4m3", done.stdout)
    if capability == "8.6":  # A comparison that Mosaic takes for unsigned would remove the mask and its bit count.
        assert str(0x01010101) in done.stdout
    sizes = [int(size) for size in re.findall(r"smem_scratch_bytes=(\d+)", done.stdout)]
    assert 0 < max(sizes) <= 99 * 1024
