"""Attention over a paged KV cache: arrays in, arrays out."""

from transom.pallas_kernels.attention import paged_attention

__all__ = ["paged_attention"]
