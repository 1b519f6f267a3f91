"""Runs a linear layer's kernel on each device of a mesh, since XLA cannot partition a kernel itself."""

import dataclasses
import functools

import jax

from transom.models.sharding import on_each_device, span, splitting, token_axes, weight_spec
from transom.pallas_kernels.formats import FP8
from transom.pallas_kernels.linear import xla
from transom.pallas_kernels.linear.api import LINEAR, linear
from transom.pallas_kernels.linear.problem import Gate, LinearProblem, Projection
from transom.pallas_kernels.target import Target


def split_linear(
    operands: Projection, target: Target, *, eps: float, offset: float, row_parallel: bool, gate: Gate | None = None
) -> jax.Array:
    """Returns what `linear` does, for a weight that is sharded over the mesh of the pass being traced."""
    axes, count = splitting()
    by_token = token_axes(len(operands.x))
    problem = LinearProblem.of(operands, eps=eps, offset=offset, gate=gate, row_parallel=row_parallel)
    tokens = problem.tokens // span(jax.sharding.get_abstract_mesh(), by_token)
    weight = weight_spec(operands.weight, row_parallel=row_parallel)
    by_axis = [*weight, *[None] * (operands.weight.ndim - len(weight))]
    by_input, *by_output = by_axis[-1:] + by_axis[:-1] if operands.weight.dtype == FP8 else by_axis
    # A weight whose usual axis does not divide is sharded along another, and is left to XLA.
    is_usual = count == 1 or (bool(by_input) if row_parallel else any(by_output))
    if not is_usual or target.choose(LINEAR, dataclasses.replace(problem.share(count), tokens=tokens)).backend == "xla":
        return xla.linear(operands, eps=eps, offset=offset, gate=gate, sharded=True)

    run = functools.partial(linear, target=dataclasses.replace(target, sharded=False), eps=eps, offset=offset)
    per_output = jax.P(*by_output)
    result = jax.P(by_token, *by_output[1 if gate else 0 :])
    specs = Projection(jax.P(by_token, by_input), weight, per_output, per_output, jax.P(), result)  # type: ignore[arg-type]
    if not by_input:
        return on_each_device(functools.partial(run, gate=gate), (specs,), result)(operands)
    # Each device has a term of the product. The all-reduce adds them, and only then do the bias and the residual join.
    terms = on_each_device(lambda local: run(local)[None], (specs,), jax.P(axes, by_token))
    product = terms(operands._replace(bias=None, residual=None)).sum(axis=0, dtype=operands.x.dtype)
    return xla.epilogue(product, operands.bias, None, operands.residual)
