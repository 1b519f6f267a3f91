"""Whole steps lowered for CUDA, which needs neither a GPU nor torch."""

import dataclasses
import json
import re
import types

import jax
import numpy as np
import pytest

import transom
from tests.support.cudnn import pretended_cudnn
from tests.support.probe import Probe
from transom import LLM
from transom.engine.api.config import AttentionOptions, StepKind
from transom.engine.build import plan_step
from transom.engine.runner.compilation.policy import compiler_options
from transom.models.layers.linear import Linear
from transom.pallas_kernels.target import has_mosaic

HOPPER = types.SimpleNamespace(compute_capability="9.0", device_kind="H100", core_count=132, platform="gpu")
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "head_dim": 64}
SIZES |= {"num_attention_heads": 3, "num_key_value_heads": 1, "sliding_window": 40, "sliding_window_pattern": 2}
KERNELS = ("mosaic_attention", "mosaic_write", "xla_attention", "mosaic_grouped_matmul")
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not has_mosaic(), reason="the Mosaic kernels need a newer JAX")]


def shape_of(decode_steps):
    """Returns the fields of a bucket with this many decode steps, or of a prefill bucket for 0."""
    return {"kind": StepKind.DECODE, "steps": decode_steps} if decode_steps else {"kind": StepKind.PREFILL}


@pytest.fixture
def calls(tmp_path):
    """Returns a function that lowers a step for a Hopper GPU, and counts its calls of each of `kernels`."""

    def count(
        fields,
        *,
        kernels=KERNELS,
        speculative=None,
        kv_cache_dtype=None,
        devices=None,
        dtype="float16",
        backend="auto",
        page_size=64,
        batch_invariant=False,
        **shape,
    ):
        sizes = {"max_model_len": 512, "max_num_seqs": 32, "kv_cache_memory_bytes": 2**25, "page_size": page_size}
        options = {"config": SIZES | fields, "speculative": speculative, "kv_cache_dtype": kv_cache_dtype}
        mesh = devices and jax.sharding.Mesh(jax.devices("cpu")[:devices], ("x",))
        probe = Probe(LLM(tmp_path, load_format="dummy", dtype=dtype, mesh=mesh, **options, **sizes))
        bucket = dataclasses.replace(probe.buckets[-1], **shape)
        attention = AttentionOptions(kv_cache_dtype=kv_cache_dtype, attention_backend=backend, page_size=page_size)
        attention = dataclasses.replace(attention, batch_invariant=batch_invariant)
        split = {"sharded": (devices or 1) > 1, "tensor_parallel_size": devices or 1}
        config = plan_step(*probe.runner.modules[:2], HOPPER, attention, **split)
        text = probe.traced_step(bucket, config).lower(lowering_platforms=("cuda",)).as_text()
        assert ("mosaic_gpu" in text) == (backend != "xla" and dtype != "float32")
        return [text.count(f"call @{name}") for name in kernels]

    return count


@pytest.mark.parametrize(
    ("model_type", "decode_steps", "kv_cache_dtype"),
    [("llama", 1, None), ("gemma3_text", 8, None), ("gemma3_text", 0, None), ("gemma3_text", 0, "int8")],
)
def test_every_layer_uses_the_mosaic_kernels(calls, model_type, decode_steps, kv_cache_dtype):
    found = calls({"model_type": model_type}, kv_cache_dtype=kv_cache_dtype, **shape_of(decode_steps))
    assert found == [6 if kv_cache_dtype else 3, 3, 0, 0]  # With 8-bit pages, those that decode have their own call.


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"model_type": "gpt_oss"} | EXPERTS, [3, 3, 0, 6]),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "fp8"}} | EXPERTS, [3, 3, 0, 6]),
        ({"model_type": "bloom", "hidden_size": 192}, [3, 0, 0, 0]),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M*", "mamba_num_heads": 8}, [1, 0, 0, 0]),
        ({"model_type": "gemma4_text", "vocab_size_per_layer_input": 64}, [2, 2, 0, 0]),  # And the portable one.
    ],
    ids=lambda each: each["model_type"] if isinstance(each, dict) else "",
)
def test_other_families_use_them_where_they_can(calls, fields, expected):
    assert calls(fields) == expected


@pytest.mark.parametrize(("decode_steps", "devices", "expected"), [(8, None, 2), (0, None, 2), (1, 2, 0)])
def test_a_delta_net_runs_its_kernel_on_one_device(calls, decode_steps, devices, expected):
    fields = {"model_type": "qwen3_5_text", "full_attention_interval": 3, "num_attention_heads": 4, "head_dim": 256}
    fields |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "num_key_value_heads": 2}
    kernels = ["mosaic_attention", "portable_delta"]
    assert calls(fields, kernels=kernels, devices=devices, **shape_of(decode_steps)) == [1, expected]


@pytest.mark.parametrize(
    ("activation", "seqs", "devices", "expected"),
    [
        ("silu", 1, None, 4),
        ("gelu_pytorch_tanh", 8, None, 4),
        ("gelu", 2, None, 3),
        ("relu", 3, None, 3),
        ("silu", 16, None, 0),
        ("silu", 1, 1, 4),
        ("silu", 1, 2, 4),
    ],
)
def test_a_few_tokens_get_fused_projections(calls, activation, seqs, devices, expected):
    fields = {"model_type": "llama", "num_hidden_layers": 1, "hidden_act": activation}
    fields |= {"intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    assert calls(fields, kernels=["mosaic_projection"], devices=devices, tokens=seqs, seqs=seqs) == [expected]


@pytest.mark.parametrize(("quantization", "expected"), [(None, [4, 0]), ({"quant_method": "fp8"}, [0, 4])])
def test_a_batch_gets_them_in_bfloat16_and_fused_quantization_in_fp8(calls, quantization, expected):
    fields = {"model_type": "llama", "num_hidden_layers": 1, "quantization_config": quantization}
    fields |= {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    kernels = ["mosaic_projection", "mosaic_norm_quant"]
    assert calls(fields, kernels=kernels, dtype="bfloat16", kv_cache_dtype="int8") == expected


@pytest.mark.parametrize(("devices", "decode_steps"), [(2, 1), (4, 0)])
def test_a_tensor_parallel_step_uses_them(calls, devices, decode_steps):
    fields = {"model_type": "gpt_oss", "num_attention_heads": 4, "num_key_value_heads": 2} | EXPERTS
    assert calls(fields, devices=devices, **shape_of(decode_steps)) == [3, 3, 0, 6]


@pytest.mark.parametrize(("decode_steps", "devices"), [(8, None), (0, 2)])
def test_the_portable_backend_turns_off_hoppers_kernels(calls, decode_steps, devices):
    kernels = ["portable_attention", *KERNELS, "mosaic_projection"]
    fields = {"model_type": "gpt_oss", "num_attention_heads": 4, "num_key_value_heads": 2} | EXPERTS
    found = calls(fields, kernels=kernels, backend="portable", devices=devices, **shape_of(decode_steps))
    assert found == [3, 0, 0, 0, 0, 0]


def test_asking_for_xla_turns_off_every_mosaic_kernel(calls):
    assert calls({"model_type": "gpt_oss"} | EXPERTS, backend="xla") == [0, 0, 3, 0]


@pytest.mark.parametrize(
    ("decode_steps", "dtype", "expected"),
    [(0, "float32", [1, 6, 0, 0, 0, 0, 0]), (8, "bfloat16", [0, 1, 1, 3, 3, 2, 0])],
)
def test_a_batch_invariant_step_uses_only_the_invariant_forms(calls, decode_steps, dtype, expected):
    fields = {"model_type": "gpt_oss", "num_hidden_layers": 1, "hidden_size": 512} | EXPERTS
    kernels = ["invariant_attention", "tiled_matmul", "mosaic_attention", "mosaic_invariant_matmul", "mosaic_rms_norm"]
    kernels += ["mosaic_grouped_matmul", "mosaic_projection"]
    assert calls(fields, kernels=kernels, batch_invariant=True, dtype=dtype, **shape_of(decode_steps)) == expected


@pytest.mark.parametrize(
    ("options", "named"),
    [({"backend": "xla"}, 'attention_backend="xla"'), ({"page_size": 8}, "page_size=8"), ({}, "a draft tree")],
)
def test_what_would_part_a_batch_invariant_step_from_hoppers_training_pass_is_refused(calls, options, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"medusa_num_heads": 3}))
    proposer = None if options else transom.Medusa(tmp_path, load_format="dummy")
    with pytest.raises(ValueError, match=f"does not cover {named}"):
        calls({"model_type": "llama"}, batch_invariant=True, speculative=proposer, **options)


def test_steps_and_the_training_pass_ask_a_gpu_for_the_same_invariant_matmuls(tmp_path, monkeypatch):
    config = SIZES | EXPERTS | {"model_type": "gpt_oss", "num_hidden_layers": 1}
    model = transom.load(tmp_path, config=config, load_format="dummy", dtype="float32")  # Which has no kernels.
    for module in ("in_jit", "training"):
        monkeypatch.setattr(f"transom.engine.{module}.device_of", lambda model: HOPPER)

    def matmuls(function, *shape):
        text = jax.jit(function).trace(model, np.ones(shape, int)).lower(lowering_platforms=("cuda",)).as_text()
        return set(re.findall(r"dot_general %\S+, %\S+, (.*)", text))

    def rollout(model, tokens):
        return transom.generate(model, tokens, tokens[:, 0], max_new_tokens=4, temperature=0, batch_invariant=True)

    def loss(model, tokens):
        return transom.logprobs(model, tokens, batch_invariant=True).sum()

    expected = matmuls(rollout, 1, 9)
    assert len(expected) > 4
    assert matmuls(rollout, 70, 3) == matmuls(loss, 2, 300) == expected
    with pretended_cudnn():
        assert matmuls(jax.grad(loss), 2, 300) > expected


def test_a_batch_invariant_gradient_runs_hoppers_kernels_forward(tmp_path, monkeypatch):
    config = SIZES | {"model_type": "gemma3_text", "num_hidden_layers": 1, "hidden_size": 512}
    model = transom.load(tmp_path, config=config, load_format="dummy", dtype="bfloat16")
    monkeypatch.setattr("transom.engine.training.device_of", lambda model: HOPPER)
    gradient = jax.jit(jax.grad(lambda *args: transom.logprobs(*args, batch_invariant=True).sum()))
    text = gradient.trace(model, np.ones((2, 30), int)).lower(lowering_platforms=("cuda",)).as_text()
    assert all(f"call @mosaic_{name}" in text for name in ("attention", "invariant_matmul", "rms_norm"))
    assert "tiled_matmul" not in text


def test_projections_stay_fused_where_attention_falls_back(calls):
    fields, kernels = {"model_type": "llama", "num_hidden_layers": 1}, ["xla_attention", "mosaic_projection"]
    assert calls(fields, kernels=kernels, page_size=8, tokens=1, seqs=1) == [1, 4]


def test_generate_uses_them_on_a_mesh_with_a_data_axis(tmp_path, monkeypatch):
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu"))
    config = SIZES | EXPERTS | {"model_type": "gpt_oss", "num_hidden_layers": 1}
    model = transom.load(tmp_path, config=config, load_format="dummy", dtype="float16", mesh=mesh)
    monkeypatch.setattr("transom.engine.in_jit.device_of", lambda model: HOPPER)
    rollout = jax.jit(lambda *args: transom.generate(*args, max_new_tokens=4, temperature=0))
    text = rollout.trace(model, np.ones((2, 9), int), np.array([9, 2])).lower(lowering_platforms=("cuda",)).as_text()
    assert [text.count(f"call @{name}") for name in KERNELS] == [2, 2, 0, 4]


@pytest.mark.parametrize(("kind", "drafts", "layers"), [("Medusa", True, 3), ("Eagle3", True, 7), ("Eagle3", False, 4)])
def test_speculation_uses_the_mosaic_kernels(calls, kind, drafts, layers, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"num_hidden_layers": 1, "medusa_num_heads": 3}))
    proposer = getattr(transom, kind)(tmp_path, load_format="dummy")
    found = calls(
        {"model_type": "gemma3_text"},
        speculative=proposer,
        kind=StepKind.VERIFY if drafts else StepKind.DECODE,
        steps=2,
    )
    assert found == [layers, layers, 0, 0]


def test_a_round_of_10_tokens_is_padded_for_the_fused_projections(calls):
    fields = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128}
    options = {"speculative": transom.NGram(4), "dtype": "bfloat16", "tokens": 2, "seqs": 2}
    assert calls(fields, kernels=["mosaic_projection"], **options) == [4]


@pytest.mark.parametrize("computed", [False, True])
def test_a_kernel_fetches_early_only_weights_that_its_step_does_not_compute(calls, monkeypatch, computed):
    from transom.pallas_kernels.linear.sm90 import launch

    operands, project, early = Linear.operands, launch.mosaic_projection, []
    if computed:
        monkeypatch.setattr(Linear, "operands", lambda *given: (each := operands(*given))._replace(weight=-each.weight))
    monkeypatch.setattr(
        launch, "mosaic_projection", lambda x, plan: early.append(plan.starts_early) or project(x, plan)
    )
    calls({"model_type": "llama"}, kind=StepKind.DECODE, steps=2, tokens=1, seqs=1)
    assert early == [not computed] * 12


def test_a_mixed_step_runs_the_model_once_and_the_head_for_each_draft(calls, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"num_hidden_layers": 1}))
    proposer = transom.Eagle3(tmp_path, load_format="dummy")
    shape = {"kind": StepKind.MIXED, "tokens": 512, "seqs": 4}
    assert calls({"model_type": "gemma3_text"}, speculative=proposer, **shape) == [7, 7, 0, 0]


@pytest.mark.parametrize(("tokens", "fused"), [(512, 3), (256, 0)])
def test_a_gated_layer_is_one_kernel_where_it_fills_the_gpu(calls, tokens, fused):
    fields = {"model_type": "llama", "intermediate_size": 4096}
    assert calls(fields, kernels=["mosaic_gated_matmul"], kind=StepKind.PREFILL, tokens=tokens) == [fused]


@pytest.mark.parametrize(
    ("quantization", "attention", "leaves_to_cublas"),
    [
        (None, {}, [512, 1024]),
        ("fp8", {}, []),
        (None, {"attention_backend": "xla"}, []),
        (None, {"batch_invariant": True}, []),
    ],
)
def test_only_large_plain_matmuls_go_untuned(tmp_path, quantization, attention, leaves_to_cublas):
    sizes = {"max_model_len": 512, "max_num_seqs": 2, "max_num_batched_tokens": 1024}
    config = SIZES | {"model_type": "gemma3_text"}
    probe = Probe(
        LLM(tmp_path, config=config, load_format="dummy", dtype="bfloat16", quantization=quantization, **sizes)
    )
    step = plan_step(*probe.runner.modules[:2], HOPPER, AttentionOptions(**attention))
    blueprint = dataclasses.replace(probe.compiler.programs.blueprint, config=step)
    untuned = [each for each in probe.buckets if "xla_gpu_enable_triton_gemm" in compiler_options(blueprint, each)]
    assert [each.tokens for each in untuned] == leaves_to_cublas
