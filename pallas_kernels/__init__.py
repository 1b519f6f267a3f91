"""Transom's kernels, as pure functions of arrays. Paged attention is the public one.

Each operation has a folder, in which `api.py` picks an implementation, `xla.py` runs on any device, and `sm90` is the
Mosaic GPU kernel for Hopper. Operations share only the modules beside this one, `invariant/`, `mosaic/` and
`tuning/`.
"""

from transom.pallas_kernels.attention.api import paged_attention
from transom.pallas_kernels.formats import ScaledPages
from transom.pallas_kernels.qk_norm import QKNorm
from transom.pallas_kernels.rope import Rope

__all__ = ["QKNorm", "Rope", "ScaledPages", "paged_attention"]
