"""Living in a trainer's process: new weights, sleep, memory, and the caller's JAX settings."""

import gc
import logging
import types
import weakref

import jax
import numpy as np
import pytest
from flax import nnx

import transom
from tests.engine.cli.test_main import MODEL
from tests.engine.scheduling.test_paging import pool
from tests.engine.scheduling.test_prefixes import assert_clean
from tests.support.probe import Probe
from tests.support.shapes import compilations
from tests.support.tiny import SMALL, params, random_prompts
from transom import LLM
from transom.engine.api.config import SizeOptions
from transom.engine.runner.memory import Demands, plan_limits
from transom.engine.runner.planner import workspace_bytes

[PROMPT] = random_prompts(21)


@pytest.fixture
def model(gemma):
    return transom.load(gemma.folder, dtype="float32")


@pytest.mark.parametrize("form", [lambda m: m, nnx.state, lambda m: jax.device_get(nnx.to_pure_dict(nnx.state(m)))])
def test_new_weights_drop_stale_prefixes_and_compile_nothing(gemma, model, form):
    llm = gemma.llm(load_format="dummy")
    llm.generate(PROMPT, params(4))
    with compilations() as seen:
        llm.update_params(form(model))
        results = llm.generate(PROMPT, params(4))
    gemma.check(results)
    assert (seen, results[0].num_cached_tokens) == ([], 0)


def test_a_float32_master_copy_is_cast_without_the_host(gemma, model):
    llm = gemma.llm(dtype="bfloat16", load_format="dummy")
    jax.config.update("jax_transfer_guard", "disallow_explicit")  # For the engine's thread too.
    try:
        jax.config.update("jax_transfer_guard_device_to_device", "allow")
        llm.update_params(model)
    finally:
        jax.config.update("jax_transfer_guard", "allow")
    for ours, master in zip(Probe(llm).weights, jax.tree.leaves(model), strict=True):
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(master).astype(jax.numpy.bfloat16), strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tree: tree.pop("norm"), "lacks the tensor norm.weight"),
        (lambda tree: tree.update(lora=np.ones(2)), "no place for: lora"),
        (lambda tree: tree["norm"].update(weight=np.ones(3)), r"norm.weight has shape \[3\]"),
        (lambda tree: tree["norm"].update(weight=np.ones(64, int)), "norm.weight must be an array of floats"),
        (lambda tree: tree["norm"]["weight"].delete(), "norm.weight has been donated or deleted"),
    ],
)
def test_a_refused_update_names_the_leaf_and_changes_nothing(gemma, model, change, message):
    llm, tree = gemma.llm(), jax.tree.map(jax.numpy.zeros_like, nnx.to_pure_dict(nnx.state(model)))
    llm.update_params(nnx.to_pure_dict(nnx.state(model)))  # Its plan must not be taken for the next tree's.
    llm.generate(PROMPT, params(4))
    change(tree)
    with pytest.raises(ValueError, match=message):
        llm.update_params(tree)
    [result] = llm.generate(PROMPT, params(4))
    gemma.check([result])
    assert result.num_cached_tokens == 20


def test_an_update_waits_for_earlier_requests_and_holds_later_ones(gemma, model):
    llm = gemma.llm()
    earlier = [llm.submit(PROMPT, params(30)) for _ in range(6)]
    model.norm.weight[...] *= np.nan
    llm.update_params(model)
    gemma.check([future.result(0) for future in earlier])
    [out] = llm.generate(PROMPT, params(4))[0].outputs
    assert (out.finish_reason, out.token_ids) == ("error", [])


def test_diverged_weights_publish_nothing_and_an_update_recovers(gemma, model):
    llm, sound = gemma.llm(chunk=8), nnx.clone(model)
    weight = model.layers[1].mlp.down_proj.weight
    weight[...] = weight[...].at[0, 0].set(np.nan)
    llm.update_params(model)
    assert {out.finish_reason for out in llm.generate(PROMPT, params(4, n=2))[0].outputs} == {"error"}
    assert np.isnan(llm.score(PROMPT)[0]).tolist() == [True] * 20
    assert not Probe(llm).scheduler.kv_manager.prefixes.cached.any()
    llm.update_params(sound)
    gemma.check(llm.generate(PROMPT, params(4)))
    assert_clean(llm)


def test_donating_the_shared_weights_is_a_clear_error_until_the_next_update(gemma, model):
    llm = LLM(model, **SMALL)
    llm.update_params(model)
    assert Probe(llm).weights[0].unsafe_buffer_pointer() == jax.tree.leaves(model)[0].unsafe_buffer_pointer()
    model = jax.jit(lambda model: jax.tree.map(lambda x: x + 0.0 * x, model), donate_argnums=0)(model)
    with pytest.raises(RuntimeError, match="donated or deleted: pass the current ones to update_params"):
        llm.generate(PROMPT, params(4))
    llm.update_params(model)
    model.norm.weight[...] *= 2  # Not seen until the next update.
    gemma.check(llm.generate(PROMPT, params(4)))


def test_sleep_frees_the_pool_and_waking_survives_a_failure(gemma):
    llm, hot = gemma.llm(seed=0), params(8, seed=None, temperature=9)
    [before], pages = llm.generate(PROMPT, hot), pool(llm)
    llm.sleep()
    assert all(array.is_deleted() for array in pages)

    def full(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    mend = Probe(llm).around_programs(full)
    with pytest.raises(MemoryError, match="no room for a KV cache of 1,048,576 bytes"):
        llm.generate(PROMPT, params(4))
    mend()
    [after] = llm.generate(PROMPT, hot)
    gemma.check([after])
    assert (after.num_cached_tokens, after.outputs[0].token_ids != before.outputs[0].token_ids) == (0, True)


def test_a_forgotten_llm_frees_its_pool(gemma):
    llm = gemma.llm()
    future = llm.submit(PROMPT, params(2))
    future.result()
    runner, thread = weakref.ref(Probe(llm).runner), Probe(llm).thread
    if thread:
        thread.join()
    del llm
    gc.collect()
    assert runner() is None


@pytest.mark.slow
def test_nothing_compiles_after_warmup_whatever_the_caller_has_set(gemma):
    llm, rng = gemma.llm(max_num_batched_tokens=64, max_model_len=100, decode_steps=4), np.random.default_rng(0)
    llm.warmup()
    extras = [{"temperature": 1}, {"temperature": 0.0, "logprobs": None}, {"top_k": 5, "top_p": 0.5, "n": 3}]
    extras += [{"presence_penalty": 1, "logit_bias": {1: 2}}, {"min_tokens": 1, "repetition_penalty": 2, "min_p": 0.1}]
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("x",))
    with compilations() as seen, jax.set_mesh(mesh), jax.default_matmul_precision("bfloat16"):
        for call in range(40):
            lengths = rng.integers(1, 61, 1 + call % 9).tolist()
            each = [params(int(rng.integers(1, 12)), **extras[rng.integers(5)]) for _ in lengths]
            llm.generate(random_prompts(*lengths, seed=call % 7), each, use_tqdm=False)
            if call == 20:
                llm.sleep()
        llm.score([PROMPT, PROMPT * 4, [1, 2]])
        llm.beam_search(PROMPT, 3, 4)
    assert seen == []


@pytest.mark.slow
def test_a_trainer_may_have_a_mesh_of_several_devices(python):
    script = f"""
import jax, transom
model, greedy = transom.load({str(MODEL)!r}), transom.SamplingParams(temperature=0, max_tokens=1)
with jax.set_mesh(jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))):
    llm = transom.LLM({str(MODEL)!r}, load_format="dummy")
    llm.update_params(jax.device_put(model, jax.P()))
    [ours] = llm.generate("a b", greedy)
assert ours == transom.LLM(model).generate("a b", greedy)[0]
"""
    done = python("-c", script, env={"JAX_NUM_CPU_DEVICES": 2})
    assert done.returncode == 0, done.stderr


def test_the_pool_takes_what_weights_other_arrays_and_the_largest_step_leave(gemma):
    llm, gib = gemma.llm(), 2**30
    gpu = types.SimpleNamespace(platform="gpu")
    memory = {"bytes_limit": 100 * gib, "bytes_in_use": 5 * gib}

    def pool_gib(workspace, utilization=0.9):
        demands = Demands(weights=16 * gib, decode_state=lambda _: gib, workspace=workspace * gib)
        options = SizeOptions(gpu_memory_utilization=utilization)
        limits, _ = plan_limits(options, Probe(llm).layout, gpu, memory, demands, model_len=2**20)
        return limits.num_pages * Probe(llm).layout.page_bytes / gib

    assert [pool_gib(1, 0.5), pool_gib(24), pool_gib(24, 1.0)] == [50 - 22, 70 - 22, 70 - 22]
    with pytest.raises(ValueError, match=r"too small for one sequence.*68,719,476,736 bytes for the largest step"):
        pool_gib(64)


@pytest.mark.slow
def test_the_largest_programs_cover_every_program_and_count_no_pool(llama, caplog):
    sizes = {"vocab_size": 49152, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 2048, "kv_cache_memory_bytes": 2**29, "page_size": 64}
    with caplog.at_level(logging.INFO, "transom"):
        llm = llama.llm(config=llama.reference.config.to_dict() | sizes, load_format="dummy", decode_steps=2, **options)
    assert caplog.text.count("0.50 GiB of KV cache") == 1
    probe = Probe(llm)
    programs = probe.compiler.programs
    cache, state = programs.buffers
    assert jax.tree.map(lambda x: x.shape, (cache, state._replace(logits_state=None))) == jax.tree.map(
        lambda x: x.shape, probe.buffers
    )
    probe.compiler.background = 1
    workspace = workspace_bytes(probe.compiler)
    compiled = map(probe.compiler.get, programs.with_companions(probe.buckets))
    needs = [each.memory_analysis().temp_size_in_bytes for each in compiled]
    assert max(needs) <= workspace * 1.25 < 2048 * 49152 * 4  # Less than the logits of a whole chunk.
