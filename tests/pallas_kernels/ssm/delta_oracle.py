"""The gated delta rule a token at a time in float64, and a check of ragged runs against it."""

import numpy as np

from transom.pallas_kernels.ssm.gated_delta import DeltaSpec
from transom.pallas_kernels.ssm.recurrence import Runs, State

PUBLISHED = DeltaSpec(heads=32, head_dim=128, groups=16, state_size=128, conv_kernel=4)


def operands(spec, tokens, rng, dtype=np.float32):
    """Some heads hardly decay, and keys resemble each other, so that each token's correction depends on many."""
    gates = [-rng.uniform(0, np.geomspace(1e-3, 4, spec.heads), (tokens, spec.heads)), rng.random((tokens, spec.heads))]
    arrays = {"inputs": rng.normal(0.5, 0.7, (tokens, spec.channels)), "gates": np.stack(gates, axis=1)}
    arrays["conv_weight"] = rng.normal(0, 0.7, (spec.conv_kernel, spec.channels))
    return {name: x.astype(dtype if name == "inputs" else np.float32) for name, x in arrays.items()}


def oracle(spec, arrays, tokens, conv_state, ssm_state):
    state = ssm_state.reshape(spec.heads, spec.head_dim, spec.state_size).astype(np.float64)
    results = np.zeros((len(tokens), spec.inner))
    for nth, token in enumerate(tokens):
        window = np.concatenate([conv_state, arrays["inputs"][token][None].astype(float)], dtype=np.float64)
        conv_state = window[1:]
        mixed = (window * arrays["conv_weight"]).sum(axis=0)
        *qk, v = np.split(mixed / (1 + np.exp(-mixed)), np.array([1, 2]) * spec.groups * spec.state_size)
        qk = (each.reshape(spec.groups, -1).repeat(spec.heads // spec.groups, 0) for each in qk)
        q, k = (each / np.sqrt((each**2).sum(axis=1, keepdims=True) + 1e-6) for each in qk)
        log_decay, beta = arrays["gates"][token].astype(np.float64)
        state *= np.exp(log_decay)[:, None, None]
        state += np.einsum("h,hp,hn->hpn", beta, v.reshape(spec.heads, -1) - np.einsum("hpn,hn->hp", state, k), k)
        results[nth] = np.einsum("hpn,hn->hp", state, q).ravel() / np.sqrt(spec.state_size)
    return conv_state, state.reshape(ssm_state.shape), results


def check_runs(spec, advance, counts, rng, accepted=None, spare=1, dtype=np.float32):
    """Checks that `advance(arrays, state, runs)` continues its slots and touches no other, amid NaN.

    With `accepted`, the states must take only so many tokens of each run.
    """
    counts = np.asarray(counts, np.int32)
    seqs, tokens = len(counts), -(-(counts.sum() + spare) // 512) * 512 if counts.max() > 8 else 64
    arrays, fresh = operands(spec, tokens, rng, dtype), rng.random(seqs) < 0.4
    slots = rng.permutation(seqs + 2)[:seqs].astype(np.int32)
    runs = Runs(np.cumsum(counts, dtype=np.int32) - counts, counts, slots, fresh)
    state = State(*(rng.normal(size=x.shape).astype(np.float32) for x in spec.allocate(seqs + 2)))
    arrays["inputs"][counts.sum() :] = arrays["gates"][counts.sum() :] = np.nan
    for x in state:
        x[slots[fresh]] = np.nan
    after, y = advance(arrays, state, runs)

    expected, results = State(*map(np.copy, state)), np.zeros(y.shape)
    for start, count, slot, begins, kept in zip(*runs, accepted or counts, strict=True):
        before = [np.zeros_like(x[slot]) if begins else x[slot] for x in state]
        span = range(start, start + count)
        *ends, results[span] = oracle(spec, arrays, span, *before)
        if kept < count:
            *ends, _ = oracle(spec, arrays, span[:kept], *before)
        if kept:
            expected.conv_state[slot], expected.ssm_state[slot] = ends
    for ours, theirs in zip((*after, y), (*expected, results), strict=True):
        # In bfloat16, each operand of a chunk's several products is rounded.
        rtol, atol = (1e-4, 1e-4) if dtype == np.float32 else (2**-7, 2**-7 * np.nanmax(np.abs(theirs)))
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol)
