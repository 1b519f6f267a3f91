"""The entry point of a recurrent layer's scan over the states that an engine keeps."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from transom.pallas_kernels import first_use
from transom.pallas_kernels.mosaic.hardware import WGMMA_ROWS
from transom.pallas_kernels.ssm.gated_delta import DeltaSpec, GatedDelta
from transom.pallas_kernels.ssm.recurrence import Recurrence, RecurrentSpec, Runs, State
from transom.pallas_kernels.target import Implementation, Operation, Target

_STATE_SIZES = (32, 64, 128, 256)  # A thread block holds 32 rows of that size in its registers.
_CHUNKED_STATE_SIZES = (64, 128)  # A thread block of the chunked kernel holds 64 rows.


Accept = Callable[[jax.Array], State]  # Returns the states after so many tokens of each run.


def scan(
    layer: Recurrence[Any], state: State, runs: Runs, target: Target, *, longest: int | None
) -> tuple[State, jax.Array]:
    """Returns what `Recurrence.scan_ragged` does."""
    return SCAN.implementation(target.choose(SCAN, layer.spec).backend)(layer, state, runs, longest)


def scan_drafts(
    layer: Recurrence[Any], state: State, runs: Runs, target: Target, *, longest: int
) -> tuple[Accept, jax.Array]:
    """Returns the outputs of `scan`, and in place of its states a function that replays the accepted tokens."""
    backend: Any = _xla_drafts if target.choose(SCAN, layer.spec).backend == "xla" else _portable_drafts
    return backend(layer, state, runs, longest)


def checked(target: Target, device: Any, specs: Iterable[RecurrentSpec]) -> Target:
    """Returns `target`, without the portable kernels if this one would serve one of `specs` and gets it wrong."""
    return first_use.checked(target, device, _samples, (spec for spec in specs if _obstacle(spec, target) is None))


def _obstacle(spec: RecurrentSpec, target: Target) -> str | None:
    if not isinstance(spec, DeltaSpec):
        return "Mamba-2 has no Mosaic kernel"
    if target.sm80_obstacle:
        return target.sm80_obstacle
    if target.sharded:
        return "the delta rule's kernel does not run on a mesh"
    if spec.head_dim % 32 or spec.state_size not in _STATE_SIZES:
        return f"the delta rule's kernel has no tiles for heads of {spec.state_size} x {spec.head_dim}"
    return None


def _sm90_obstacle(spec: RecurrentSpec, target: Target) -> str | None:
    if obstacle := _obstacle(spec, target) or target.sm90_obstacle:
        return obstacle
    if spec.head_dim % WGMMA_ROWS or spec.state_size not in _CHUNKED_STATE_SIZES:
        return f"the chunked kernel has no tiles for heads of {spec.state_size} x {spec.head_dim}"
    return None


def _sm90(layer: GatedDelta, state: State, runs: Runs, longest: int | None) -> tuple[State, jax.Array]:
    """Applies whole chunks of a bfloat16 prefill with the tensor cores, and all other tokens one by one."""
    from transom.pallas_kernels.ssm.portable import portable_delta  # JAX 0.10 cannot import these.
    from transom.pallas_kernels.ssm.sm90 import mosaic_delta

    dtype = layer.inputs.dtype
    if longest is not None or dtype != jnp.bfloat16 or len(layer.inputs) < WGMMA_ROWS:
        return _portable(layer, state, runs, longest)
    before = _conv_rows(state, runs)
    activated = layer.convolve_long(before, runs)
    conv_state = runs.write(state.conv_state, layer.last_inputs(before, runs))
    tokens = layer.flat_chunk(activated.astype(jnp.float32))
    tokens = tokens._replace(q=tokens.q.astype(dtype), k=tokens.k.astype(dtype), v=tokens.v.astype(dtype))
    ssm_state, y, rest = mosaic_delta(state.ssm_state, tokens, runs)
    ssm_state, y = portable_delta(ssm_state, tokens, rest, y, longest=None, keep=True)
    return State(conv_state, ssm_state), _zero_outside(runs, y)


def _portable(layer: GatedDelta, state: State, runs: Runs, longest: int | None) -> tuple[State, jax.Array]:
    from transom.pallas_kernels.ssm.portable import portable_delta  # JAX 0.10 cannot import it.

    before = _conv_rows(state, runs)
    activated = layer.convolve_ragged(before, runs)
    conv_state = runs.write(state.conv_state, layer.last_inputs(before, runs))
    ssm_state, y = portable_delta(state.ssm_state, layer.flat_chunk(activated), runs, longest=longest, keep=True)
    return State(conv_state, ssm_state), _zero_outside(runs, y)


def _portable_drafts(layer: GatedDelta, state: State, runs: Runs, longest: int) -> tuple[Accept, jax.Array]:
    """Holds the convolution's results for the replay, since computing them again takes six kernels."""
    from transom.pallas_kernels.ssm.portable import portable_delta

    before = _conv_rows(state, runs)
    tokens = layer.flat_chunk(layer.convolve_ragged(before, runs))
    _, y = portable_delta(state.ssm_state, tokens, runs, longest=longest, keep=False)

    def accept(counts: jax.Array) -> State:
        accepted = runs._replace(counts=counts)
        ssm_state, _ = portable_delta(state.ssm_state, tokens, accepted, longest=longest, keep=True)
        return State(accepted.write(state.conv_state, layer.last_inputs(before, accepted)), ssm_state)

    return accept, _zero_outside(runs, y)


def _conv_rows(state: State, runs: Runs) -> jax.Array:
    """Returns a copy of each run's state of the convolution, so that the states can then change in place."""
    return lax.optimization_barrier(runs.read(state.conv_state))


def _zero_outside(runs: Runs, y: jax.Array) -> jax.Array:
    """Returns a kernel's outputs as `[tokens, inner]` float32, with zeros for the tokens in no run."""
    _, nth = runs.locate(len(y))
    return jnp.where(nth[:, None] >= 0, y.reshape(len(y), -1), 0).astype(jnp.float32)


def _xla(layer: Recurrence[Any], state: State, runs: Runs, longest: int | None) -> tuple[State, jax.Array]:
    return layer.scan_ragged(state, runs, longest)


def _xla_drafts(layer: Recurrence[Any], state: State, runs: Runs, longest: int) -> tuple[Accept, jax.Array]:
    def accept(counts: jax.Array) -> State:
        # Slots that depend on the counts stop XLA from keeping every layer's old rows until now.
        accepted = runs._replace(counts=counts, slots=jnp.where(counts > 0, runs.slots, 0))
        return layer.scan_ragged(state, accepted, longest)[0]

    return accept, layer.scan_ragged(state, runs, longest)[1]


def _samples(spec: DeltaSpec, _: Target) -> Iterator[tuple[str, Any, Any]]:
    rng = np.random.default_rng(0)

    def uniform(*shape: int) -> jax.Array:
        return jnp.float32(rng.random(shape))

    for name, counts, longest in (("decoding", [1, 1], 1), ("a prefill", [3, 37], None)):
        gates = jnp.stack([-uniform(sum(counts), spec.heads), uniform(sum(counts), spec.heads)], axis=1)
        inputs, weight = uniform(sum(counts), spec.channels) - 0.5, uniform(spec.conv_kernel, spec.channels)
        layer = {"inputs": inputs, "gates": gates, "conv_weight": weight}
        state = State(*(uniform(*rows.shape) for rows in spec.allocate(3)))
        runs = Runs(jnp.int32([0, counts[0]]), jnp.int32(counts), jnp.int32([2, 0]), jnp.array([True, False]))

        def run(backend: str, layer: Any, state: State, runs: Runs, longest: int | None) -> tuple[State, jax.Array]:
            return SCAN.implementation(backend)(GatedDelta(spec=spec, **layer), state, runs, longest)

        jitted = jax.jit(run, static_argnums=(0, 4))
        found, expected = (jitted(backend, layer, state, runs, longest) for backend in ("portable", "xla"))
        yield f"the delta rule in {name}", found, expected


SCAN: Operation[RecurrentSpec] = Operation(
    "scan",
    (
        Implementation("mosaic", _sm90, _sm90_obstacle),
        Implementation("portable", _portable, _obstacle),
        Implementation("xla", _xla),
    ),
)
