"""Whatever shapes a program gives a fresh one, and nothing else does."""

import functools
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import transom
from tests.support.probe import Probe, disguise_environment, read_source_from
from tests.support.shapes import compilations, jax_setting, lowered_by
from tests.support.tiny import MAIN_FIRST, SMALL, TINY_CONFIGS, Tiny, params, random_prompts
from transom.engine.runner.compilation import key
from transom.engine.runner.devices import Devices
from transom.models.layers.mlp import ACTIVATIONS, GatedMLP
from transom.pallas_kernels.tuning import cache as tuning_cache

FRESH = ["allocate"]  # An engine builds this program at once, and all of its programs' keys have the same parts.


@pytest.fixture
def start(llama):
    """Returns a function that makes an engine, and says what it lowered. The cache starts with one engine's."""

    def start(tiny=llama, **options):
        return lowered_by(lambda: tiny.llm(load_format="dummy", **options).close())

    assert start() == FRESH
    return start


def test_each_option_and_each_field_of_the_config(start, llama):
    config = llama.reference.config.to_dict()
    changes = [{"rms_norm_eps": 1e-3}, {"hidden_act": "gelu"}, {"hidden_act": "gelu_new"}, {"intermediate_size": 32}]
    changes += [{"rope_parameters": config["rope_parameters"] | {"rope_theta": 501.0}}]
    options = [{"config": config | change} for change in changes]
    options += [{"dtype": "bfloat16"}, {"kv_cache_dtype": "int8"}, {"quantization": "fp8"}, {"page_size": 8}]
    options += [{"max_num_seqs": 3}, {"max_model_len": 100}, {"kv_cache_memory_bytes": 2**19}, {"decode_steps": 2}]
    options += [{"attention_window": 8}, {"attention_window": 8, "sink_tokens": 2}, {"attention_backend": "xla"}]
    options += [{"logprobs_mode": "processed_logprobs"}, {"speculative": transom.NGram(2)}]
    options += [{"speculative": transom.NGram(3)}]
    assert [each for each in options if start(**each) != FRESH] == []
    assert start() == start(seed=1) == start(enable_prefix_caching=False) == start(**options[-1]) == []


def test_bans_count_and_other_side_files_do_not(start, llama, tmp_path):
    tiny = llama.copy(tmp_path)
    assert start(tiny.edit(finetuning_task="poems").edit("generation_config.json", do_sample=True)) == []
    assert start(tiny.edit("generation_config.json", suppress_tokens=[3])) == FRESH


def test_the_source(start, monkeypatch, tmp_path):
    (tmp_path / "pallas_kernels").mkdir()
    kernel = tmp_path / "pallas_kernels" / "kernel.py"
    for text in ("x = 1", "x = 2"):
        kernel.write_text(text)
        read_source_from(monkeypatch, tmp_path)
        assert [start(), start()] == [FRESH, []]
    kernel.write_text("x = 3")  # This process may import either version, so it keeps nothing.
    assert start(page_size=8) == start(page_size=8) == FRESH
    read_source_from(monkeypatch, tmp_path / "a frozen program")
    assert start() == start() == FRESH


def test_the_libraries_and_the_host(start, monkeypatch):
    for library in ("jax", "jaxlib", "flax"):
        monkeypatch.setattr(f"{library}.__version__", "0.0.1")
        assert start() == FRESH
    disguise_environment(monkeypatch, gpu_libraries=["jax_cuda13_plugin-0.0.1.dist-info"])
    assert start() == FRESH
    disguise_environment(monkeypatch, host_processor=["one without AVX"])
    assert [start(), start()] == [FRESH, []]


def test_the_settings_of_xla_and_jax(start, monkeypatch):
    for name, value in [("jax_default_matmul_precision", "highest"), ("jax_threefry_partitionable", False)]:
        with jax_setting(name, value):
            assert start() == FRESH
    with jax_setting("jax_explain_cache_misses", False), jax_setting("jax_persistent_cache_min_entry_size_bytes", 7):
        assert start() == []
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")
    assert start() == FRESH


def test_the_tuning(start, monkeypatch, tmp_path):
    monkeypatch.setenv("TRANSOM_TUNING_CACHE", str(tmp_path / "tuning.json"))
    for size in (64, 128):
        tuning_cache.store("a problem", {"size": size})
        assert [start(), start()] == [FRESH, []]


def test_the_card(start):
    def digest(**changes):
        facts = {"id": 0, "device_kind": "H100", "compute_capability": "9.0", "driver": "cuda 13"} | changes
        client = types.SimpleNamespace(platform_version=facts.pop("driver"))
        return key.environment_digest(Devices(types.SimpleNamespace(client=client, **facts)))

    changes = [{}, {"id": 1}, {"device_kind": "H200"}, {"compute_capability": "10.0"}, {"driver": "cuda 12"}]
    assert len({digest(**change) for change in changes}) == len(changes)
    for count in (2, 4):
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:count], ("x",))
        assert [start(mesh=mesh), start(mesh=mesh)] == [FRESH, []]


@pytest.mark.parametrize("model_type", MAIN_FIRST)
@pytest.mark.slow
def test_every_family_can_be_keyed(tmp_path, model_type):
    tiny = Tiny.write(tmp_path / "model", model_type, **TINY_CONFIGS[model_type])
    assert [lowered_by(functools.partial(tiny.llm, load_format="dummy")) for _ in range(2)] == [FRESH, []]


def test_every_activation_and_a_draft_model_can_be_keyed(start, llama):
    assert len({key.canonical_pickle(each) for each in ACTIVATIONS.values()}) == 5
    assert [start(speculative=transom.DraftModel(llama.folder)) for _ in range(2)] == [FRESH, []]


@pytest.mark.slow
def test_a_method_that_the_user_replaced_is_traced(llama, monkeypatch):
    def logprobs():
        return llama.llm().generate(random_prompts(5), params(1))[0].outputs[0].top_logprobs

    before = logprobs()
    monkeypatch.setattr(GatedMLP, "__call__", lambda self, x, ctx, norm, residual: residual)
    assert logprobs() != before


class Lookup(transom.models.CausalLM):
    """A user's model, whose logits depend on things that its pytree does not show."""

    vocab_size = 64
    max_len = 32
    table = np.zeros((64, 64), np.float32)  # Large enough that JAX keeps it out of a program's text.
    reads = "first"

    def __init__(self):
        self.first = nnx.Param(jnp.arange(64.0) / 64)
        self.second = nnx.Param(-jnp.arange(64.0) / 64)

    def hidden_states(self, tokens, attend):
        x = jnp.asarray(self.table)[tokens] + getattr(self, self.reads)[...][None]
        return [x + 0 * attend(*[x[:, None]] * 3)[:, 0]]

    def logits(self, hidden):
        return hidden


def test_a_users_model_is_traced_at_every_start_and_compiled_once(monkeypatch, caplog):
    def compiles():
        caplog.clear()
        with caplog.at_level("INFO", "transom"), compilations() as seen, transom.LLM(Lookup(), **SMALL) as llm:
            [result] = llm.generate([3, 5], params(1, temperature=0))
        assert "jit(transom_prefill)" in seen
        expected = jax.nn.log_softmax(Lookup.table[5] + getattr(Lookup(), Lookup.reads)[...])
        top = result.outputs[0].top_logprobs[0]
        np.testing.assert_allclose(list(top.values()), expected[np.array(list(top))], atol=1e-5)
        return "prefill step" in caplog.text

    assert [compiles(), compiles()] == [True, False]
    monkeypatch.setattr(Lookup, "table", np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32))
    assert compiles()
    monkeypatch.setattr(Lookup, "reads", "second")
    assert compiles()


def test_a_blueprint_comes_back_from_its_pickle(gemma):
    blueprint = Probe(gemma.llm(speculative=transom.NGram())).compiler.programs.blueprint
    pickled = key.canonical_pickle(blueprint)
    copy = pickle.loads(pickled)
    assert (copy.config, copy.limits, copy.leaves) == (blueprint.config, blueprint.limits, blueprint.leaves)
    assert key.canonical_pickle(copy) == pickled
