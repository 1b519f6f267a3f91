"""`batch_invariant=True`: the same bits alone, under any schedule, in `transom.generate` and in the training pass."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import transom
from tests.engine.speculative.scripted import TREE, Scripted
from tests.support.lora import adapted
from tests.support.optimized import optimized_jit
from tests.support.probe import Probe, admitting_whatever_fits_now, steps_per_call
from tests.support.tiny import ALTERNATING, GEMMA, LLAMA3_ROPE, SIZES, TINY_CONFIGS, VOCAB, Tiny, params, random_prompts
from transom import LLM
from transom.models.params import parameters

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
FAMILIES = {
    "gemma3_text": GEMMA | ALTERNATING | {"sliding_window": 72},
    "llama": {"num_hidden_layers": 2, "rope_parameters": LLAMA3_ROPE},
    "qwen3_moe": TINY_CONFIGS["qwen3_moe"],
}
# Sizes at which a GPU would use its Mosaic kernels, and cuBLAS would split the depth.
FOR_A_GPU = {"hidden_size": 1024, "intermediate_size": 4096, "moe_intermediate_size": 512, "head_dim": 64}
FOR_A_GPU |= {"max_position_embeddings": 2048, "std": 0.04}
SETTINGS = (  # The training pass can reproduce all but the last.
    {"logprobs": None},
    {"temperature": 0.7, "logprobs": None},
    {"temperature": 0},
    {"temperature": 1.3, "top_k": 150, "top_p": 0.99},
    {"top_p": 0.8},
    {"min_p": 0.02, "repetition_penalty": 1.3, "frequency_penalty": 0.3, "presence_penalty": 0.1},
)
ANSWER = 20


@dataclasses.dataclass(eq=False)
class Subject:
    """A model, a request with each of `SETTINGS`, and an engine that has answered each alone."""

    tiny: Tiny
    stretch: int  # Multiplies all lengths, so that prompts span several of the device's chunks of keys.
    batch_invariant: bool = True
    cached_tokens: int = 0  # That `changed_answers` has found in the prefix cache.

    def __post_init__(self):
        self.model = transom.load(self.tiny.folder, dtype="bfloat16")
        stem, *tails = random_prompts(*(self.stretch * length for length in (50, 70, 5, 90, 1, 12, 30)))
        self.prompts = [stem + tail if number % 2 == 0 else tail for number, tail in enumerate(tails)]
        self.answer = ANSWER * self.stretch
        self.params = [params(self.answer, seed=seed, **each) for seed, each in enumerate(SETTINGS)]
        self.llm = self.engine(page_size=4 if self.stretch == 1 else 16)

    @functools.cached_property
    def alone(self):
        results = []
        for request in zip(self.prompts, self.params, strict=True):
            self.llm.sleep()  # It empties the prefix cache.
            results += self.llm.generate(*request, use_tqdm=False)
        return results

    def engine(self, **options):
        """Returns an engine whose KV cache is too small for all the requests at once."""
        config = self.tiny.reference.config
        length = 164 * self.stretch
        token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        sizes = {"max_model_len": length, "kv_cache_memory_bytes": length * token_bytes, "max_num_seqs": 3}
        sizes["max_num_batched_tokens"] = 32 * self.stretch**2
        mode = {"batch_invariant": self.batch_invariant, "logprobs_mode": "processed_logprobs"}
        return LLM(self.model, **sizes | mode | options)

    def changed_answers(self, llm, seed):
        """Runs a random batch under a random token budget, and returns the requests whose answers changed."""
        alone = self.alone  # Before the budget changes.
        rng = np.random.default_rng(seed)
        chosen = rng.integers(len(self.prompts), size=rng.integers(3, 9))
        Probe(llm).limit_chunks(int(rng.integers(20, 32 * self.stretch**2 + 1)))
        if rng.random() < 0.5:
            llm.sleep()
        with admitting_whatever_fits_now():
            results = llm.generate([self.prompts[n] for n in chosen], [self.params[n] for n in chosen], use_tqdm=False)
        self.cached_tokens += sum(each.num_cached_tokens for each in results)
        return [n for n, result in zip(chosen, results, strict=True) if result.outputs != alone[n].outputs]

    def packed(self, seed, rows):
        """Packs the answers at random places. Returns `logprobs`'s keywords, and what was sampled, or else NaN."""
        rng = np.random.default_rng(seed)
        shape = rows, (560 // rows + 40) * self.stretch
        batch = {name: np.zeros(shape, np.int32) for name in ("tokens", "segment_ids", "top_k")}
        batch |= {name: np.ones(shape, np.float32) for name in ("temperature", "top_p")}
        sampled, used = np.full(shape, np.nan, np.float32), np.zeros(rows, int)
        for number in sorted(range(len(SETTINGS) - 1), key=lambda n: rng.random() - len(self.prompts[n]) * (rows > 1)):
            [out], row = self.alone[number].outputs, used.argmin()
            tokens = self.prompts[number] + out.token_ids
            used[row] += rng.integers(3) + len(tokens)
            whole = row, slice(used[row] - len(tokens), used[row])
            batch["tokens"][whole], batch["segment_ids"][whole] = tokens, number + 1
            for name in ("temperature", "top_k", "top_p"):
                batch[name][row, used[row] - self.answer : used[row]] = getattr(self.params[number], name)
            sampled[row, used[row] - self.answer : used[row]] = out.token_logprobs
        return batch, sampled


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    """Returns a function that makes each subject once."""
    with contextlib.ExitStack() as engines:

        @functools.cache
        def make(name, stretch):
            fields = FAMILIES[name] | (FOR_A_GPU if stretch > 1 else {})
            if "sliding_window" in fields:
                fields["sliding_window"] *= stretch
            made = Subject(Tiny.write(tmp_path_factory.mktemp(name), name, **fields), stretch)
            engines.enter_context(made.llm)
            return made

        yield make


@pytest.fixture
def subject(request, subjects):
    return subjects(*request.param)


def for_families(*names):
    """Runs a test for these families at a tiny size, all but the first as slow tests, and on a GPU for all."""
    tiny = [(names[0], 1), *(slow((name, 1)) for name in names[1:])]
    large = [pytest.param((name, 8), marks=pytest.mark.gpu) for name in FAMILIES]
    return pytest.mark.parametrize("subject", tiny + large, indirect=True, ids="{0[0]}-x{0[1]}".format)


def assert_same_bits(ours, sampled):
    """Compares wherever `sampled` is not NaN."""
    known = ~np.isnan(sampled)
    assert known.any()
    np.testing.assert_array_equal(np.asarray(ours)[known], np.asarray(sampled, np.float32)[known])


@for_families(*FAMILIES)
def test_no_batch_budget_prefix_hit_or_preemption_changes_a_bit(subject):
    for seed in range(12):
        assert subject.changed_answers(subject.llm, seed) == [], seed
    assert subject.llm.stats()["preemptions"] > 0
    assert subject.cached_tokens > 0


@for_families(*FAMILIES)
def test_the_training_pass_gives_the_sampled_bits_however_it_is_packed(subject):
    for seed in range(3):
        batch, sampled = subject.packed(seed, rows=1)
        assert_same_bits(transom.logprobs(subject.model, **batch, batch_invariant=True), sampled)


@for_families("gemma3_text")
def test_scoring_gives_the_sampled_bits(subject):
    for number in (0, 1):
        [out] = subject.alone[number].outputs
        temperature = subject.params[number].temperature
        scores = subject.llm.score([[7] * 9, subject.prompts[number] + out.token_ids], temperature=temperature)
        assert scores[1][-subject.answer :] == out.token_logprobs


@for_families(*FAMILIES)
def test_the_invariant_arithmetic_is_as_near_to_transformers_as_the_usual(subject):
    tokens = np.array([subject.prompts[2]])
    expected = subject.tiny.logits(tokens)[0].log_softmax(-1).numpy()[range(tokens.size - 1), tokens[0, 1:]]
    [invariant], usual = subject.llm.score(tokens[0]), transom.logprobs(subject.model, tokens)[0, 1:]
    assert np.median(np.abs(invariant - expected)) < 1.5 * np.median(np.abs(usual - expected)) < 0.1


@pytest.mark.slow
@for_families(*FAMILIES)
def test_without_the_mode_those_comparisons_fail(subject):
    usual = Subject(subject.tiny, subject.stretch, batch_invariant=False)
    with usual.llm:
        assert any(usual.changed_answers(usual.llm, seed) for seed in range(12))
    batch, sampled = usual.packed(0, rows=1)
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        assert_same_bits(transom.logprobs(usual.model, **batch), sampled)


@pytest.mark.slow
@for_families("gemma3_text")
def test_neither_speculation_nor_the_page_size_changes_a_bit(subject):
    page_size, parents = (7, TREE) if subject.stretch == 1 else (48, (-1, 0, 1, 2))  # As Hopper's kernel needs them.
    proposer = Scripted(subject.alone, right=[4, 0, 2, 1, 3], parents=parents)
    with subject.engine(page_size=page_size, speculative=proposer, max_num_seqs=2, kv_cache_memory_bytes=2**24) as llm:
        for seed in range(4):
            assert subject.changed_answers(llm, seed) == [], seed
        assert 0 < llm.stats()["accepted_tokens"] < llm.stats()["drafted_tokens"]


@pytest.mark.slow
@for_families("qwen3_moe")
def test_under_a_gradient_the_bits_stay_and_the_gradient_is_the_usual_one(subject):
    """The trainer has a float32 master copy, which it casts within its own `jax.jit`."""
    batch, sampled = subject.packed(0, rows=2)
    master = jax.tree.map(lambda x: x.astype(jnp.float32) * (1 + 2.0**-10), subject.model)
    is_smooth = ~np.isnan(sampled) & (batch["top_p"] == 1)  # Rounding may move a token across a cutoff.

    def loss(master, batch_invariant):
        model = jax.tree.map(lambda x: x.astype(jnp.bfloat16), master)
        logprobs = transom.logprobs(model, **batch, batch_invariant=batch_invariant)
        return jnp.where(is_smooth & (batch["temperature"] > 0), logprobs, 0).sum(), logprobs

    run = optimized_jit(jax.value_and_grad(loss, has_aux=True), static_argnums=1)
    ((_, logprobs), ours), (_, usual) = run(master, True), run(master, False)
    assert_same_bits(logprobs, sampled)
    for name, expected in parameters(usual).items():
        assert np.linalg.norm(parameters(ours)[name] - expected) < 0.15 * np.linalg.norm(expected), name


def tiny_model(folder, name, dtype, **fields):
    tiny = Tiny.write(folder, name, **(TINY_CONFIGS | FAMILIES)[name] | fields)
    return tiny, transom.load(folder, dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "fields"),
    [
        ("gpt_oss", "float32", {}),
        ("bloom", "float16", {"num_hidden_layers": 1}),
        (
            "gemma4_text",
            "bfloat16",
            {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3, "num_kv_shared_layers": 1}
            | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_generate_and_the_training_pass_agree_in_other_families_and_dtypes(name, dtype, fields, tmp_path):
    tiny, model = tiny_model(tmp_path, name, dtype, **fields)
    prompts = np.array(random_prompts(60, 60))
    generate = optimized_jit(functools.partial(transom.generate, max_new_tokens=12, batch_invariant=True))
    score = optimized_jit(functools.partial(transom.logprobs, batch_invariant=True))
    out = generate(model, prompts, np.array([60, 60]), key=jax.random.key(0))
    tokens = np.hstack([prompts, out.tokens])
    assert_same_bits(score(model, tokens[1:])[:, 60:], out.logprobs[1:])
    expected = np.take_along_axis(tiny.logits(tokens).log_softmax(-1).numpy()[:, 59:-1], tokens[:, 60:, None], 2)
    tolerance = {"float32": 2e-5, "float16": 0.01, "bfloat16": 0.06}[dtype]
    assert np.median(np.abs(out.logprobs - expected[..., 0])) < tolerance


@pytest.mark.slow
def test_a_row_of_generate_with_its_own_key_is_the_same_alone_and_beside_drafts(tmp_path):
    _, model = tiny_model(tmp_path, "llama", "bfloat16", num_hidden_layers=1)
    prompts, lengths = np.array(random_prompts(70, 70, 70)), np.array([70, 3, 58])
    keys = jax.random.split(jax.random.key(0), 3)
    run = functools.partial(transom.generate, model, max_new_tokens=ANSWER, temperature=0.8, batch_invariant=True)
    alone = run(prompts[2:, :58], lengths[2:], key=keys[2], page_size=5)
    together = run(prompts, lengths, key=keys, speculative=transom.DraftModel(model, num_tokens=3))
    jax.tree.map(lambda one, many: np.testing.assert_array_equal(one[0], many[2]), alone, together)
    with pytest.raises(ValueError, match="one for each of 3 rows"):
        run(prompts, lengths, key=keys[:2])


@pytest.mark.slow
def test_adapters_keep_their_bits_beside_each_other_and_in_the_trainer(tmp_path):
    _, base = tiny_model(tmp_path, "llama", "bfloat16", num_hidden_layers=1)
    model, prompts = adapted(base), random_prompts(40, 9, 21)
    requests = [params(ANSWER, lora=lora, logprobs=None) for lora in (None, False, "named")]
    sizes = {"max_num_seqs": 3, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": 2**20}
    with steps_per_call(decode=4), LLM(model, batch_invariant=True, max_loras=2, **sizes) as llm:
        llm.load_lora("named", nnx.state(adapted(base, rank=3), nnx.LoRAParam))
        together = [result.outputs[0] for result in llm.generate(prompts, requests)]
        assert together == [llm.generate(*each)[0].outputs[0] for each in zip(prompts, requests, strict=True)]
    for trained, prompt, out in zip((model, base), prompts, together, strict=False):
        logprobs = transom.logprobs(trained, np.array([prompt + out.token_ids]), batch_invariant=True)
        assert_same_bits(logprobs[0, len(prompt) :], out.token_logprobs)


DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 4}, "max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("fields", "options", "named"),
    [
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M*", "num_hidden_layers": 2}, {}, "recurrent layers"),
        ({}, {"quantization": "fp8"}, "FP8 weights"),
        ({}, {"mesh": 2}, "a mesh"),
        (DYNAMIC, {}, "dynamic RoPE or LongRoPE past 16 tokens"),
    ],
)
def test_a_model_that_is_not_covered_is_refused_by_every_entry_point(fields, options, named, tmp_path):
    if "mesh" in options:
        options = {"mesh": jax.sharding.Mesh(jax.devices("cpu")[:2], ("model",))}
    config = SIZES | {"model_type": "llama", "num_hidden_layers": 1} | fields
    model = transom.load(tmp_path, config=config, load_format="dummy", **options)
    tokens = np.ones((1, 32), np.int32)
    for run in (
        functools.partial(LLM, model, max_model_len=32),
        functools.partial(transom.generate, model, tokens, [9], max_new_tokens=1, temperature=0),
        functools.partial(transom.logprobs, model, tokens),
    ):
        with pytest.raises(ValueError, match=f"batch_invariant=True does not cover {named}"):
            run(batch_invariant=True)


def test_a_users_own_model_is_refused():
    class Own(transom.models.CausalLM):
        vocab_size = max_len = VOCAB

        def hidden_states(self, tokens, attend):
            x = jax.nn.one_hot(tokens, VOCAB)[:, None]
            return [attend(x, x, x)[:, 0]]

        def logits(self, hidden):
            return hidden

    with pytest.raises(ValueError, match="does not cover Own, a model of your own"):
        transom.logprobs(Own(), np.ones((1, 4), np.int32), batch_invariant=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype": "int8"}, "does not cover a kv_cache_dtype of int8"),
        ({"attention_window": 8, "sink_tokens": 2}, "does not cover sink_tokens"),
        ({"batch_invariant": "yes"}, "batch_invariant must be"),
    ],
)
def test_an_option_that_is_not_covered_is_refused(llama, options, message):
    with pytest.raises(ValueError, match=message):
        llama.llm(**{"batch_invariant": True} | options)
