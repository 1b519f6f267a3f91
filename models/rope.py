"""A config's RoPE frequencies, with their scaling rules."""

from collections.abc import Callable

import numpy as np

from transom.models.config import Config
from transom.pallas_kernels import Rope


def _llama3(frequencies: np.ndarray, settings: Config) -> np.ndarray:
    """Slows the waves that are long next to the training context, keeps the short ones, and blends between."""
    turns = settings.size("original_max_position_embeddings") / (2 * np.pi / frequencies)
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return kept * frequencies + (1 - kept) * frequencies / settings.number("factor")


_SCALINGS: dict[str, Callable[[np.ndarray, Config], np.ndarray]] = {
    "default": lambda frequencies, settings: frequencies,
    "linear": lambda frequencies, settings: frequencies / settings.number("factor"),
    "llama3": _llama3,
}


def read_rope(settings: Config, head_dim: int) -> Rope:
    """`settings` holds `rope_theta`, the type under either of its names, and that type's fields."""
    type_key = "rope_type" if "rope_type" in settings.fields else "type"
    scaling = _SCALINGS.get(str(settings.get(type_key, "default")))
    if scaling is None:
        raise settings.error(type_key, f"is not a supported RoPE type ({', '.join(_SCALINGS)})")
    if settings.number("partial_rotary_factor", 1) != 1:
        raise settings.error("partial_rotary_factor", "is not supported")
    if head_dim % 2:
        raise ValueError(f"RoPE needs an even head size, got {head_dim}")
    # Rounded to float32 at each stage, as in training, since a last-bit difference grows with the
    # position. NumPy's own float32 power is a few bits off.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    frequencies = 1 / (settings.number("rope_theta") ** exponents.astype(np.float64)).astype(np.float32)
    return Rope(tuple(scaling(frequencies, settings).tolist()))
