"""Helpers that watch what an engine compiles, or make it compile less."""

import contextlib

import jax

from tests.support.probe import Probe


@contextlib.contextmanager
def compilations():
    """Collects the names of the programs that any thread lowers. One from Transom's compile cache is not lowered."""
    seen = []

    def note(event, seconds, **details):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def few_shapes(llm):
    """Pads every batch to the largest bucket of its kind, so that there are fewer steps to compile."""
    probe = Probe(llm)
    widest = {(bucket.kind, bucket.steps): bucket for bucket in probe.buckets}
    probe.buckets = [bucket for bucket in probe.buckets if bucket in widest.values()]
    return llm


@contextlib.contextmanager
def jax_setting(name, value):
    """Changes one of JAX's settings for every thread, where its own context managers change it for one."""
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


def lowered_by(work):
    """Returns the labels of the engine's programs that `work()` lowers, such as `"allocate"` or `"prefill"`."""
    with compilations() as seen:
        work()
    return sorted(name.removeprefix("jit(transom_").removesuffix(")") for name in seen if "transom_" in name)
