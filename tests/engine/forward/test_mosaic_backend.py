"""Whole models on the Mosaic kernels, against transformers and the XLA backend."""

import functools

import jax
import numpy as np
import pytest

import transom
from tests.engine.scheduling.test_paging import fill_free_pages
from tests.engine.speculative.scripted import TREE, Scripted
from tests.support.probe import Probe
from tests.support.shapes import few_shapes
from tests.support.tiny import GEMMA, TINY_CONFIGS, Tiny, params, random_prompts
from transom.engine.api.config import StepKind
from transom.engine.forward.context import with_separate_decode
from transom.engine.runner.packing.buckets import Bucket
from transom.pallas_kernels import paged_attention
from transom.pallas_kernels.formats import FP8

MODELS = {
    "llama": {"head_dim": 64, "num_attention_heads": 6, "hidden_size": 96},
    "gemma3_text": GEMMA | {"head_dim": 128, "sliding_window": 40, "query_pre_attn_scalar": 100},
}
EVERY_EXPERT = {
    "qwen3_moe": {"num_experts": 2},
    "qwen3_5_moe_text": {"num_experts": 2},
    "qwen3_next": {"num_experts": 2},
    "mixtral": {"num_local_experts": 2},
    "gpt_oss": {"num_local_experts": 2},
    "nemotron_h": {"n_routed_experts": 2, "n_group": 1, "topk_group": 1},
}
PRECISIONS = pytest.mark.parametrize(("dtype", "page_size", "atol"), [("bfloat16", 16, 0.15), ("float16", 64, 0.02)])


@pytest.fixture(params=MODELS)
def tiny(request, tmp_path):
    return Tiny.write(tmp_path, request.param, std=0.1, **MODELS[request.param])


@pytest.mark.gpu
@PRECISIONS
def test_mosaic_generates_what_xla_does(tiny, dtype, page_size, atol):
    options = {"dtype": dtype, "page_size": page_size, "kv_cache_memory_bytes": 2**24}
    llm, steps = tiny.llm(**options, decode_steps=8, max_num_batched_tokens=32), set()
    assert llm.stats()["attention_backend"] == "mosaic"
    Probe(llm).buckets = [bucket for bucket in Probe(llm).buckets if bucket.seqs == 4]  # Fewer steps to compile.

    def poison(launch, batch):
        fill_free_pages(llm, np.nan)
        steps.add(Bucket.holding(batch, Probe(llm).buckets))
        return launch(batch)

    Probe(llm).around_launch(poison)
    results = llm.generate(random_prompts(2, 31, 150), params(100))
    tiny.check(results, atol=atol)
    assert {(bucket.kind, bucket.steps) for bucket in steps} >= {(StepKind.PREFILL, 1), (StepKind.DECODE, 8)}

    # Near ties make the two backends' answers part, so XLA replays Mosaic's at a few points.
    xla = tiny.llm(**options, attention_backend="xla", enable_prefix_caching=False)
    for result in results:
        out = result.outputs[0]
        for index in (1, 20, 64, 99):
            [replay] = xla.generate(result.prompt_token_ids + out.token_ids[:index], params(1))
            ours, theirs = out.top_logprobs[index], replay.outputs[0].top_logprobs[0]
            shared = ours.keys() & theirs.keys()
            assert len(shared) >= 15
            np.testing.assert_allclose([ours[t] for t in shared], [theirs[t] for t in shared], rtol=0, atol=atol)


@pytest.mark.gpu
@PRECISIONS
def test_mosaic_generates_inside_jit(tiny, dtype, page_size, atol):
    model, [prompt] = transom.load(tiny.folder, dtype=dtype), random_prompts(150)
    run = functools.partial(transom.generate, max_new_tokens=60, attention_backend="mosaic", page_size=page_size)
    out = jax.device_get(jax.jit(run)(model, np.array([prompt]), np.array([150]), key=jax.random.key(0)))
    tokens = out.tokens[0].tolist()
    expected = tiny.logits([prompt + tokens])[0, 149:-1].log_softmax(-1)[range(60), tokens]
    np.testing.assert_allclose(out.logprobs[0], expected, rtol=0, atol=atol)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "int8", "attention_window": 48, "sink_tokens": 4}]
)
def test_8_bit_pages_and_sink_tokens_agree_with_xla(tmp_path, options):
    tiny = Tiny.write(tmp_path, "llama", std=0.1, **MODELS["llama"])
    options = options | {
        "dtype": "float16",
        "page_size": 32,
        "kv_cache_memory_bytes": 2**24,
        "max_num_batched_tokens": 32,
    }
    # The first two decode while the last prompt is prefilled.
    results = few_shapes(tiny.llm(**options, attention_backend="mosaic")).generate(
        random_prompts(3, 60, 90), params(40)
    )
    xla = tiny.llm(**options, attention_backend="xla")
    for result in results:
        [scores] = xla.score([result.prompt_token_ids + result.outputs[0].token_ids])
        # The backends' roundings differ, which now and then moves a stored value by a whole step.
        np.testing.assert_allclose(result.outputs[0].token_logprobs, scores[-40:], rtol=0, atol=0.08)


@pytest.mark.parametrize("backend", ["xla", pytest.param("mosaic", marks=pytest.mark.gpu)])
def test_a_separate_call_for_the_sequences_that_decode_changes_nothing(backend):
    rng = np.random.default_rng(0)
    q, sink_q = rng.normal(size=(2, 48, 4, 64)).astype(np.float16)
    pages, table = rng.normal(size=(2, 28, 2, 32, 64)).astype(FP8), rng.permutation(28).reshape(7, 4)
    attention = functools.partial(paged_attention, window=40, sink_tokens=4, backend=backend)
    whole, apart = jax.jit(attention), jax.jit(functools.partial(with_separate_decode, attention))
    for _ in range(20):
        counts = rng.choice([0, 1, 1, 1, 2, 6], 7)
        args = q, *pages, table, (counts + rng.integers(120, size=7)) * (counts > 0), np.cumsum([0, *counts])
        np.testing.assert_allclose(apart(*args, sink_q=sink_q), whole(*args, sink_q=sink_q), atol=4e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_a_batch_runs_on_fused_projections(tmp_path, quantization):
    tiny = Tiny.write(tmp_path, "llama", std=0.02, head_dim=64, hidden_size=256, intermediate_size=384)
    options = {"dtype": "bfloat16", "page_size": 16, "kv_cache_memory_bytes": 2**24, "quantization": quantization}
    llm = few_shapes(tiny.llm(**options, decode_steps=8, max_num_seqs=16, max_num_batched_tokens=32))
    tiny.check(llm.generate(random_prompts(*range(1, 14)), params(20)), atol=0.2 if quantization else 0.025)


@pytest.mark.gpu("portable")
@pytest.mark.parametrize("kv_cache_dtype", [None, "int8"])
def test_the_portable_backend_matches_transformers(tiny, kv_cache_dtype):
    options = {"dtype": "float16", "page_size": 32, "kv_cache_memory_bytes": 2**24, "kv_cache_dtype": kv_cache_dtype}
    llm = few_shapes(tiny.llm(**options, attention_backend="portable", speculative=transom.NGram(back_off=False)))
    tiny.check(llm.generate(random_prompts(2, 31, 90), params(80)), atol=0.1 if kv_cache_dtype else 0.02)
    assert {choice["backend"] for choice in llm.stats()["kernels"]} == {"portable", "xla"}


@pytest.mark.gpu("portable")
def test_the_portable_backend_runs_experts_and_delta_nets(tmp_path):
    name = "qwen3_5_moe_text"
    sizes = {"head_dim": 64, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "moe_intermediate_size": 64}
    tiny = Tiny.write(tmp_path, name, std=0.05, **TINY_CONFIGS[name] | sizes | EVERY_EXPERT[name])
    options = {"dtype": "bfloat16", "page_size": 16, "kv_cache_memory_bytes": 2**24, "max_num_batched_tokens": 32}
    llm = few_shapes(tiny.llm(**options, attention_backend="portable"))
    portable = {choice["operation"] for choice in llm.stats()["kernels"] if choice["backend"] == "portable"}
    assert portable == {"attention", "moe", "scan"}
    tiny.check(llm.generate(random_prompts(2, 31, 90), params(40)), atol=0.15)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["draft", "tree"])
def test_mosaic_verifies_drafts(tmp_path, kind):
    tiny = Tiny.write(tmp_path, "gemma3_text", std=0.1, **MODELS["gemma3_text"])
    options = {"dtype": "float16", "page_size": 16, "kv_cache_memory_bytes": 2**24, "attention_backend": "mosaic"}
    prompts, proposer = random_prompts(2, 31, 90), transom.DraftModel(tiny.folder, back_off=False)
    if kind == "tree":
        proposer = Scripted(few_shapes(tiny.llm(**options)).generate(prompts, params(80)), [4, 0, 2], TREE)
    llm = few_shapes(tiny.llm(**options, speculative=proposer))
    tiny.check(llm.generate(prompts, params(80)), atol=0.02)
    assert llm.stats()["accepted_tokens"] > 40


@pytest.mark.gpu
def test_the_delta_rules_kernel_takes_only_the_accepted_drafts(tmp_path):
    """A round's 20 tokens are also padded for the fused projections."""
    sizes = {"head_dim": 64, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "intermediate_size": 128}
    tiny = Tiny.write(tmp_path, "qwen3_5_text", std=0.05, **TINY_CONFIGS["qwen3_5_text"] | sizes)
    options = {"dtype": "bfloat16", "page_size": 16, "kv_cache_memory_bytes": 2**25, "max_num_batched_tokens": 32}
    prompts = random_prompts(2, 31, 90)
    proposer = Scripted(few_shapes(tiny.llm(**options)).generate(prompts, params(60)), [4, 0, 2, 1])
    llm = few_shapes(tiny.llm(**options, speculative=proposer))
    assert {each["backend"] for each in llm.stats()["kernels"] if each["operation"] == "scan"} == {"mosaic"}
    tiny.check(llm.generate(prompts, params(60)), atol=0.15)
    assert 10 < llm.stats()["accepted_tokens"] < llm.stats()["drafted_tokens"]


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", TINY_CONFIGS)
def test_each_family_runs_in_bfloat16(model_type, tmp_path):
    """Every expert is chosen, since rounding may change a choice and with it the logits."""
    sizes = {"hidden_size": 192, "num_attention_heads": 3} if model_type in ("bloom", "gpt2") else {"head_dim": 64}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    sizes |= {"intermediate_size": 128, "moe_intermediate_size": 64} | EVERY_EXPERT.get(model_type, {})
    std, atol = (0.03, 0.07) if model_type == "gemma4_text" else (0.05, 0.15)
    tiny = Tiny.write(tmp_path, model_type, std=std, **TINY_CONFIGS[model_type] | sizes | {"global_head_dim": 512})
    if model_type == "gemma4_text":
        # It does not scale its scores. With gains near 1, bfloat16 moves transformers' own log-probabilities by 1.
        for name, gain in tiny.reference.named_parameters():
            if name.endswith("q_norm.weight"):
                gain.data *= len(gain) ** -0.5
        tiny.reference.save_pretrained(tmp_path, max_shard_size="250KB")
    llm = few_shapes(tiny.llm(dtype="bfloat16", page_size=16, kv_cache_memory_bytes=2**24, max_num_batched_tokens=32))
    assert llm.stats()["attention_backend"] == ("mixed" if model_type == "gemma4_text" else "mosaic")
    tiny.check(llm.generate(random_prompts(2, 31, 90), params(40)), atol=atol)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["mistral", "gpt_oss"])
def test_fp8_weights_stay_close_to_the_unquantized_ones(model_type, tmp_path):
    sizes = {"head_dim": 64, "intermediate_size": 128} | EVERY_EXPERT.get(model_type, {})
    tiny = Tiny.write(tmp_path, model_type, std=0.05, **TINY_CONFIGS[model_type] | sizes)
    options = {"dtype": "bfloat16", "page_size": 16, "kv_cache_memory_bytes": 2**24, "max_num_batched_tokens": 32}
    llm = few_shapes(tiny.llm(**options, quantization="fp8"))
    tiny.check(llm.generate(random_prompts(2, 31, 90), params(40)), atol=0.2)


@pytest.mark.gpu
def test_the_kernels_run_under_shard_map_on_a_mesh_of_one_gpu(tmp_path):
    sizes = {"head_dim": 64, "intermediate_size": 128} | EVERY_EXPERT["gpt_oss"]
    tiny = Tiny.write(tmp_path, "gpt_oss", std=0.05, **TINY_CONFIGS["gpt_oss"] | sizes)
    options = {"dtype": "float16", "page_size": 16, "kv_cache_memory_bytes": 2**24, "max_num_batched_tokens": 32}
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("tensor",))
    llm = few_shapes(tiny.llm(**options, mesh=mesh, attention_backend="mosaic"))
    tiny.check(llm.generate(random_prompts(2, 31, 90), params(40)), atol=0.02)
