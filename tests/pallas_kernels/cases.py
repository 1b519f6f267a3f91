"""One list of attention cases for every backend, and the dense float64 oracle that judges them."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np

# Of the largest error in a head's output, relative to the root mean square of that output.
TOLERANCE = {"float32": 2e-5, "float16": 6e-3, "bfloat16": 4e-2}


def dense_attention(q, k, v, scale=None, window=None, soft_cap=None):
    """The last `len(q)` positions of one sequence. `k` and `v` are `[length, kv_heads, head_dim]`."""
    q, k, v = (np.asarray(x).astype(np.float64) for x in (q, k, v))
    group = q.shape[1] // k.shape[1]
    out = np.zeros_like(q)
    for row, head in np.ndindex(q.shape[:2]):
        stop = len(k) - len(q) + row + 1
        if stop <= 0:
            continue
        seen = slice(0 if window is None else max(0, stop - window), stop)
        scores = k[seen, head // group] @ q[row, head] * (q.shape[2] ** -0.5 if scale is None else scale)
        if soft_cap is not None:
            scores = soft_cap * np.tanh(scores / soft_cap)
        weights = np.exp(scores - scores.max())
        out[row, head] = weights @ v[seen, head // group] / weights.sum()
    return out


@dataclasses.dataclass(frozen=True)
class Case:
    kv_lens: tuple
    q_lens: tuple | None = None
    kv_heads: int = 2
    group: int = 4
    head_dim: int = 64
    page_size: int = 16
    dtype: str = "bfloat16"
    scale: float | None = None
    window: int | None = None
    soft_cap: float | None = None
    padding: int = 0  # Rows of q that belong to no sequence.
    junk: float = np.nan  # Fills everything that no query may see.

    @property
    def options(self):
        return {"scale": self.scale, "window": self.window, "soft_cap": self.soft_cap}

    def build(self, seed=0):
        """The arguments of `paged_attention`, and the right result."""
        rng = np.random.default_rng(seed)
        dtype, size = jnp.dtype(self.dtype), self.page_size
        q_lens = self.q_lens or (1,) * len(self.kv_lens)
        bounds = np.cumsum([0, *q_lens])
        q = 2 * rng.standard_normal((bounds[-1] + self.padding, self.kv_heads * self.group, self.head_dim))
        q = q.astype(dtype)
        num_pages = sum(-(-n // size) for n in self.kv_lens) + 2
        pools = np.full((2, num_pages, self.kv_heads, size, self.head_dim), self.junk, dtype)
        free = iter(rng.permutation(num_pages))
        table = rng.choice([-1, 0, num_pages, 2**31 - 1], (len(q_lens), max(self.kv_lens) // size + 2))
        expected = np.zeros(q.shape)
        for seq, length in enumerate(self.kv_lens):
            kv = rng.standard_normal((2, length, self.kv_heads, self.head_dim)).astype(dtype)
            rows = slice(bounds[seq], bounds[seq + 1])
            expected[rows] = dense_attention(q[rows], *kv, **self.options)
            first = 0 if self.window is None else max(0, length - q_lens[seq] - self.window + 1)
            for column, positions in itertools.groupby(range(first, length), lambda p: p // size):
                page = table[seq, column] = next(free)
                for position in positions:
                    pools[:, page, :, position % size] = kv[:, position]
        arrays = [q, *pools, table.astype(np.int32), np.array(self.kv_lens, np.int32)]
        if self.q_lens:
            arrays.append(bounds.astype(np.int32))
        return [jnp.array(x) for x in arrays], expected

    def check(self, out, expected):
        assert out.dtype == self.dtype
        error = np.abs(np.asarray(out).astype(np.float64) - expected).max(axis=-1)
        allowed = TOLERANCE[self.dtype] * np.sqrt(np.mean(expected**2, axis=-1))  # Zeros must be exact.
        assert np.all(error <= allowed), f"wrong at (token, head) {np.argwhere(~(error <= allowed))[:8].tolist()}"


EDGES = (1, 15, 16, 17, 0, 63, 64, 65, 129, 300)

DECODE_CASES = {
    f"head{head_dim}-page{page_size}": Case(
        EDGES,
        head_dim=head_dim,
        page_size=page_size,
        kv_heads=1,
        dtype=("bfloat16", "float16")[(i + i // 4) % 2],
        window=(None, 100, None)[i % 3],
    )
    for i, (head_dim, page_size) in enumerate(itertools.product((64, 128, 256), (16, 32, 64, 128)))
} | {
    "smollm2-heads": Case((5, 200, 77), kv_heads=3, group=3, page_size=64),
    "multi-head": Case((40, 130), kv_heads=3, group=1, head_dim=128),
    "group-7": Case((40, 130), group=7, head_dim=128, page_size=32),
    "multi-query-20": Case((40, 130), kv_heads=1, group=20),
    "multi-query-64": Case((40, 130), kv_heads=1, group=64, dtype="float16"),
    "window-1": Case(EDGES, kv_heads=1, window=1),
    "window-of-a-page": Case(EDGES, kv_heads=1, window=64, page_size=64, junk=np.inf),
    "window-within-a-page": Case((3, 100, 250), window=5, page_size=128, head_dim=128),
    "soft-cap": Case((9, 150), soft_cap=2.0, scale=0.3, dtype="float16"),
    "long": Case((2111,), kv_heads=1, head_dim=128, page_size=64),
    "all-empty": Case((0, 0)),
    "everything": Case((1500, 0, 31), group=3, head_dim=256, page_size=32, window=700, soft_cap=5.0, scale=0.1),
}

XLA_ONLY_CASES = {
    "float32": Case(EDGES, dtype="float32", head_dim=16, page_size=4),
    "odd-sizes": Case((7, 50), dtype="float32", head_dim=80, page_size=5, group=3, window=11),
    "prefill": Case((150,), q_lens=(150,), dtype="float32"),
    "prefill-bf16": Case((70, 9), q_lens=(70, 9), padding=49),
    "prefill-fp16": Case((70, 40), q_lens=(33, 9), dtype="float16", junk=np.inf),
    "mixed": Case((200, 0, 9, 64, 33, 90), q_lens=(70, 0, 1, 64, 0, 3), dtype="float32", padding=6),
    "chunks-past-window": Case((300, 41), q_lens=(140, 37), dtype="float32", window=8, page_size=4, soft_cap=3.0),
}
