"""Refuses a model that has leaves which the engine would silently ignore, such as an adapter."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.interpreters import partial_eval
from jax.tree_util import PyTreeDef

from transom.models.attend import AttentionCall
from transom.models.causal_lm import CausalLM, model_spec
from transom.models.context import ForwardContext
from transom.models.layers.decoder import Decoder
from transom.models.layers.mtp import MTP_PREFIX
from transom.models.params import first_of, leaf_name, parameters
from transom.models.spec import RecordingTarget
from transom.pallas_kernels.ssm.recurrence import Recurrence

_TRACED_TOKENS = 2


def check_all_leaves_used(model: CausalLM) -> None:
    """Raises if the engine's passes, `hidden_states` and `logits`, would leave out a leaf that matters.

    In Transom's families every leaf matters. A module of the user's own may keep counters, RNG streams or a value
    head, so there only the LoRA parameters matter, and whatever the logits of `model(tokens)` depend on.
    """
    check_not_intercepted(model)
    model_spec(model)  # A model that breaks the protocol has unused leaves too, and this gives the better error.
    leaves, structure = jax.tree.flatten(model)
    if unused := _unused_leaves(structure, tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)):
        raise ValueError(
            f"the model has the leaf {first_of(unused)}, which its hidden_states and logits do not use, so the "
            "engine would ignore it: merge it into the weights, or remove it"
        )


def check_not_intercepted(model: CausalLM) -> None:
    """Raises if Qwix has changed the model in a way that the engine would bypass.

    Qwix gives the model a subclass that intercepts JAX's matmuls during one method, `__call__` by default. The engine
    never calls that one, and the fused kernels of Transom's families escape the interception of any method.
    """
    members = vars(type(model))
    if "_unquantized_type" not in members:
        return
    if "__call__" not in members and not isinstance(model, Decoder):
        return
    if adapters := _lora_leaves(model):
        raise ValueError(
            f"the model has the LoRA leaf {first_of(adapters)} from Qwix, which the engine would ignore: "
            "use transom.add_lora, or add the adapters to the weights of the original model and pass that"
        )
    raise ValueError("Qwix has quantised the model, which the engine would ignore: pass the original model")


class _Collector(ForwardContext):
    """Stands in for attention and the recurrent scans, and keeps their inputs, which count as used."""

    def __init__(self) -> None:
        super().__init__(RecordingTarget())
        self.inputs: list[object] = []

    def positions(self, num_tokens: int) -> jax.Array:
        return jnp.zeros(num_tokens, jnp.int32)

    def run_attention(self, call: AttentionCall) -> jax.Array:
        self.inputs += [call.q, call.kv, call.per_head, call.qk_norm]
        return call.q

    def run_scan(self, layer: int, recurrence: Recurrence[Any]) -> jax.Array:
        self.inputs += [value for name, value in vars(recurrence).items() if name != "spec"]
        return jnp.zeros((len(recurrence.inputs), recurrence.spec.inner), jnp.float32)


@functools.lru_cache(maxsize=32)
def _unused_leaves(structure: PyTreeDef, leaves: tuple[jax.ShapeDtypeStruct, ...]) -> list[str]:
    """Returns the names of the leaves that matter and that the engine's forward pass does not read."""
    model = jax.tree.unflatten(structure, leaves)
    used = _leaves_read_by(_engine_pass, model)
    unused = [name for name in parameters(model) if name not in used]
    if not unused or isinstance(model, Decoder):
        return [name for name in unused if not name.startswith(MTP_PREFIX)]
    needed = {*_lora_leaves(model), *_leaves_read_by(_called_logits, model)}
    return [name for name in unused if name in needed]


def _leaves_read_by(run: Callable[[CausalLM], object], model: CausalLM) -> set[str]:
    """Returns the names of the leaves that the result of `run(model)` depends on."""
    jaxpr = jax.make_jaxpr(run)(model).jaxpr
    _, is_read = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return {name for name, read in zip(parameters(model), is_read, strict=True) if read}


def _engine_pass(model: CausalLM) -> object:
    """Runs the model as the engine does, and returns everything that the engine would use."""
    context = _Collector()
    states = model.hidden_states(jnp.zeros(_TRACED_TOKENS, jnp.int32), context.attend)
    return list(states), model.logits(states[-1]), context.inputs


def _called_logits(model: CausalLM) -> list[jax.Array]:
    """Returns the logits among the results of `model(tokens)`, or nothing if the model cannot be called so."""
    try:
        results = model(jnp.zeros((1, _TRACED_TOKENS), jnp.int32))
    except Exception:  # A module may define `__call__` with arguments of its own.
        return []
    return [x for x in jax.tree.leaves(results) if jnp.shape(x) == (1, _TRACED_TOKENS, model.vocab_size)]


def _lora_leaves(model: CausalLM) -> list[str]:
    nodes = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return [leaf_name(path) for path, node in nodes if isinstance(node, nnx.LoRAParam)]
