"""What recurrent layers share: a causal convolution, a matrix state for each head, and the scans over a batch.

A subclass of `Recurrence` says how one chunk of tokens reads and changes the heads' states.
"""

import abc
import dataclasses
import math
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_SHORT_CHUNK = 8  # Tokens in a chunk when several sequences advance together.
_SHORT_SEQS = 32  # How many do so.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentSpec:
    """The sizes of one recurrent layer, in Mamba's words. A delta net calls B the key, C the query and x the value."""

    heads: int
    head_dim: int  # Of x.
    groups: int  # Consecutive heads share B and C.
    state_size: int  # Of B and C.
    conv_kernel: int  # The width of the convolution.
    shards: int = 1  # The devices over which tensor parallelism splits the groups' states.

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """The channels of the convolution, which are x, B and C side by side in some order."""
        return self.inner + 2 * self.groups * self.state_size

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's state on one device."""
        return 4 * ((self.conv_kernel - 1) * self.channels + self.inner * self.state_size // self.shards)

    def allocate(self, rows: int) -> "State":
        """Returns zeroed states for `rows` sequences."""
        conv_shape = rows, self.conv_kernel - 1, self.channels
        ssm_shape = rows, self.groups, self.heads // self.groups, self.head_dim, self.state_size
        return State(jnp.zeros(conv_shape, jnp.float32), jnp.zeros(ssm_shape, jnp.float32))


Spec = TypeVar("Spec", bound=RecurrentSpec, covariant=True)


class State(NamedTuple):
    """One layer's recurrent state, with a row for each sequence's slot."""

    conv_state: jax.Array  # [rows, conv_kernel - 1, channels]: the convolution's last inputs.
    ssm_state: jax.Array  # [rows, groups, heads in a group, head_dim, state_size]


class Runs(NamedTuple):
    """Each sequence's run of new tokens on the flat token axis, and its slot. All fields are `[seqs]`."""

    starts: jax.Array
    counts: jax.Array
    slots: jax.Array
    fresh: jax.Array  # The sequence begins with this run, so it starts from zeros whatever its slot holds.

    def tokens(self, size: int, nowhere: int) -> jax.Array:
        """Returns the indices of each run's tokens, as `[seqs, size]` padded with `nowhere`."""
        nth = jnp.arange(size, dtype=jnp.int32)[None]
        return jnp.where(nth < self.counts[:, None], self.starts[:, None] + nth, nowhere)

    def locate(self, num_tokens: int) -> tuple[jax.Array, jax.Array]:
        """Returns each token's run and its index within that, which is -1 for a token in no run."""
        nth = jnp.arange(num_tokens, dtype=jnp.int32)[:, None] - self.starts[None]
        nth = jnp.where((nth >= 0) & (nth < self.counts[None]), nth, -1)
        return lax.argmax(nth, 1, jnp.int32), nth.max(axis=1)

    def rows(self, states: jax.Array) -> jax.Array:
        """Returns each run's row of `states`, which is out of range if it has no tokens."""
        return jnp.where(self.counts > 0, self.slots, len(states))

    def read(self, states: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(self.fresh, range(1, states.ndim)), 0, states[self.rows(states)])

    def write(self, states: jax.Array, new: jax.Array) -> jax.Array:
        return states.at[self.rows(states)].set(new, mode="drop")


class Decays(NamedTuple):
    """How much of earlier terms is left within a chunk. The last two axes of each are groups and their heads."""

    between: jax.Array  # [rows, size, size, ...]: at a token, of an earlier token's term or its own. Otherwise 0.
    of_state: jax.Array  # [rows, size, ...]: at a token, of the state before the chunk.

    @classmethod
    def of(cls, log_decays: jax.Array, positions: jax.Array | None) -> "Decays":
        """Takes each token's own decay. With `positions`, nothing is left from before the start of its sequence."""
        total = jnp.cumsum(log_decays, axis=1)
        nth = np.arange(total.shape[1], dtype=np.int32)
        causal: np.ndarray | jax.Array = np.tri(len(nth), dtype=bool)[None]
        if positions is not None:
            causal = causal & (positions[:, :, None] >= (nth[:, None] - nth)[None])
        between = jnp.exp(jnp.where(causal[..., None, None], total[:, :, None] - total[:, None], -jnp.inf))
        return cls(between, _if_within(positions, nth[None] + 1, jnp.exp(total)))


_Progress = tuple[State, jax.Array, Runs]  # The states, the outputs so far, and the tokens that are left.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recurrence(abc.ABC, Generic[Spec]):
    """One layer's operands. Results are `[tokens, inner]` float32."""

    long_chunk: ClassVar[int]  # Tokens in a chunk when one sequence advances at a time, as in prefill.

    spec: Spec
    inputs: jax.Array  # [tokens, channels], before the convolution.
    gates: jax.Array  # [tokens, ...] float32. A token whose gates are zero leaves the heads' states alone.
    conv_weight: jax.Array  # [conv_kernel, channels]
    bias: jax.Array | None = None  # [channels]

    @abc.abstractmethod
    def mix(
        self, ssm_state: jax.Array, activated: jax.Array, gates: jax.Array, positions: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Advances each row of `ssm_state` by a chunk, `[rows, size, ...]`, and returns it with the chunk's outputs.

        With `positions`, `[rows, size]`, a token sees no further back than the start of its own sequence.
        """

    def of_tokens(self, indices: jax.Array) -> Self:
        """Returns the operands of some tokens. An index past the last gives one that leaves the heads' states alone."""
        inputs, gates = (x.at[indices].get(mode="fill", fill_value=0) for x in (self.inputs, self.gates))
        return dataclasses.replace(self, inputs=inputs, gates=gates)

    def einsum(self, spec: str, left: jax.Array, right: jax.Array) -> jax.Array:
        """Multiplies float32 arrays, at full precision only if the model is in float32."""
        return jnp.einsum(spec, left, right, precision="highest" if self.inputs.dtype == jnp.float32 else "default")

    def scan_batch(self, batch: int, width: int, positions: jax.Array | None = None) -> jax.Array:
        """Scans `batch` rows of `width` tokens, from zero states. It is differentiable.

        With `positions`, `[batch, width]`, the state and the convolution start again at each token of position 0.
        """
        size = max(min(width, self.long_chunk), 1)

        def chunks(x: jax.Array) -> jax.Array:
            padded = jnp.pad(x, [(0, 0), (0, -width % size)] + [(0, 0)] * (x.ndim - 2))
            return padded.reshape(batch, math.ceil(width / size), size, *x.shape[2:]).swapaxes(0, 1)

        @jax.checkpoint  # A chunk's decays are `size` numbers for each token and head, too many to keep.
        def one(state: State, chunk: tuple[jax.Array, jax.Array, jax.Array | None]) -> tuple[State, jax.Array]:
            inputs, gates, positions = chunk
            conv_state, activated = self._convolve(state.conv_state, inputs, jnp.full(batch, size), positions)
            ssm_state, y = self.mix(state.ssm_state, activated, gates, positions)
            return State(conv_state, ssm_state), y

        inputs, gates = (x.reshape(batch, width, *x.shape[1:]) for x in (self.inputs, self.gates))
        _, y = lax.scan(one, self.spec.allocate(batch), jax.tree.map(chunks, (inputs, gates, positions)))
        return lax.collapse(lax.collapse(y.swapaxes(0, 1), 1, 3)[:, :width], 0, 2)

    def scan_ragged(self, state: State, runs: Runs, longest: int | None) -> tuple[State, jax.Array]:
        """Scans a ragged batch, and returns the new states and the outputs, with zeros for tokens in no run.

        The states change in place if `state` is donated. `longest` is a static bound on the counts, if there is one.
        Otherwise the cost follows the counts.
        """
        y = jnp.zeros((len(self.inputs), self.spec.inner), jnp.float32)
        if longest is not None:
            return self._advance(state, y, runs, longest)

        def drain(progress: _Progress, seqs: int, size: int, leave: int) -> _Progress:
            """Advances the `seqs` longest runs by chunks of `size`, until none has more than `leave` tokens left."""

            def advance(progress: _Progress) -> _Progress:
                state, y, runs = progress
                counts, picked = lax.top_k(runs.counts, seqs)
                counts = jnp.minimum(counts, size)
                chunk = Runs(runs.starts[picked], counts, runs.slots[picked], runs.fresh[picked])
                done = jnp.zeros_like(runs.counts).at[picked].set(counts)
                rest = Runs(runs.starts + done, runs.counts - done, runs.slots, runs.fresh & (done == 0))
                return *self._advance(state, y, chunk, size), rest

            return lax.while_loop(lambda progress: progress[2].counts.max() > leave, advance, progress)

        progress = drain((state, y, runs), seqs=1, size=min(self.long_chunk, len(y)), leave=2 * _SHORT_CHUNK)
        state, y, _ = drain(progress, seqs=min(_SHORT_SEQS, len(runs.counts)), size=_SHORT_CHUNK, leave=0)
        return state, y

    def convolve_ragged(self, before: jax.Array, runs: Runs) -> jax.Array:
        """Returns the convolution's activated results on the flat token axis, given each run's state `before` it."""
        kept = self.spec.conv_kernel - 1
        run, nth = runs.locate(len(self.inputs))
        inputs = self.inputs.astype(jnp.float32)

        def tap(distance: int) -> jax.Array:
            earlier = before.at[run, kept + nth - distance].get(mode="clip", wrap_negative_indices=False)
            return (
                jnp.where(nth[:, None] >= distance, jnp.roll(inputs, distance, axis=0), earlier) if distance else inputs
            )

        [activated] = self._activate([tap(kept - number)[None] for number in range(kept + 1)])
        return activated

    def convolve_long(self, before: jax.Array, runs: Runs) -> jax.Array:
        """Returns what `convolve_ragged` does, rounded to the inputs' dtype. It is quicker where runs are long.

        It convolves the whole axis as one sequence, which needs no gather, and then replaces each run's first results.
        """
        kept = self.spec.conv_kernel - 1
        count, dtype = len(self.inputs), self.inputs.dtype
        padded = jnp.pad(self.inputs, ((kept, 0), (0, 0)))[None]
        [activated] = self._activate([padded[:, tap : tap + count].astype(jnp.float32) for tap in range(kept + 1)])
        tokens = runs.tokens(kept, count)
        _, first = self._convolve(before, self.of_tokens(tokens).inputs, runs.counts, None)
        return activated.astype(dtype).at[tokens].set(first.astype(dtype), mode="drop")

    def last_inputs(self, before: jax.Array, runs: Runs) -> jax.Array:
        """Returns each run's state of the convolution after its tokens, given the one `before` them."""
        kept = self.spec.conv_kernel - 1
        last = runs.counts[:, None] + jnp.arange(-kept, 0, dtype=jnp.int32)[None]  # Counted from each run's start.
        own = self.inputs.at[runs.starts[:, None] + last].get(mode="clip").astype(jnp.float32)
        older = jnp.take_along_axis(before, (kept + last)[..., None], axis=1, mode="clip")
        return jnp.where(last[..., None] >= 0, own, older)

    def _advance(self, state: State, y: jax.Array, runs: Runs, size: int) -> tuple[State, jax.Array]:
        """Advances each run's slot by one chunk of `size` tokens, which must hold all of `runs.counts`."""
        tokens = runs.tokens(size, len(y))
        chunk = self.of_tokens(tokens)
        conv_state, activated = self._convolve(runs.read(state.conv_state), chunk.inputs, runs.counts, None)
        after, results = self.mix(runs.read(state.ssm_state), activated, chunk.gates, None)
        y = y.at[tokens].set(results, mode="drop")
        return State(runs.write(state.conv_state, conv_state), runs.write(state.ssm_state, after)), y

    def _convolve(
        self, conv_state: jax.Array, inputs: jax.Array, counts: jax.Array, positions: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the convolution's state after `counts` tokens of each row, and its activated results."""
        size = inputs.shape[1]
        width = self.spec.conv_kernel
        window = jnp.concatenate([conv_state, inputs.astype(jnp.float32)], axis=1)
        conv_state = jax.vmap(lambda row, count: lax.dynamic_slice_in_dim(row, count, width - 1))(window, counts)
        taps = [_if_within(positions, width - 1 - tap, window[:, tap : tap + size]) for tap in range(width)]
        return conv_state, self._activate(taps)

    def _activate(self, taps: list[jax.Array]) -> jax.Array:
        """Filters the convolution's inputs, oldest first and each `[rows, size, channels]`, and activates the sum."""
        filtered = sum(values * self.conv_weight[tap][None, None] for tap, values in enumerate(taps))
        return jax.nn.silu(filtered if self.bias is None else filtered + self.bias[None, None])


def _if_within(positions: jax.Array | None, distance: Any, x: jax.Array) -> jax.Array:
    """Zeroes the terms of `x`, `[rows, size, ...]`, that come from before the start of a token's sequence."""
    if positions is None:
        return x
    return jnp.where(jnp.expand_dims(positions >= distance, range(2, x.ndim)), x, 0)
