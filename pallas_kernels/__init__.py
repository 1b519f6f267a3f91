"""Attention over a paged KV cache: arrays in, arrays out."""

from transom.pallas_kernels.attention import paged_attention
from transom.pallas_kernels.rope import Rope
from transom.pallas_kernels.storage import ScaledPages

__all__ = ["Rope", "ScaledPages", "paged_attention"]
