"""The engine against transformers while the pool is tight, dirty or failing."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transom
from tests.support.probe import Probe, near_columns
from tests.support.shapes import few_shapes, jax_setting
from tests.support.tiny import GEMMA, Tiny, params, random_prompts
from transom.engine.api.config import StepKind
from transom.engine.runner.packing.buckets import Bucket


def pool(llm):
    return jax.tree.leaves(Probe(llm).buffers[0])


def fill_free_pages(llm, value):
    free = np.array(Probe(llm).scheduler.kv_manager.table.owners == 0)[:, None, None, None]
    cache, state = Probe(llm).buffers
    Probe(llm).buffers = jax.tree.map(lambda pages: jnp.where(free, value, pages), cache), state


def page_bytes(llm):
    return llm.stats()["kv_cache_memory_bytes"] // llm.stats()["num_pages"]


@pytest.mark.parametrize("window", [1, 3, 4, 5])
@pytest.mark.slow
def test_a_window_counts_the_query_itself(window, tmp_path):
    fields = GEMMA | {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "sliding_window": window}
    tiny = Tiny.write(tmp_path, "gemma3_text", **fields)
    prompts = np.array(random_prompts(10) * 3)
    prompts[1, 9 - window] ^= 1  # The last token outside the window.
    prompts[2, 10 - window] ^= 1  # The first inside it.
    outcomes = [np.asarray(transom.load(tiny.folder, dtype="float32")(prompts)[:, -1])]
    for chunk in (32, 1):  # As one prompt, and as decode steps.
        results = tiny.llm(chunk=chunk).generate(prompts, params(1, temperature=0))
        tiny.check(results)
        outcomes.append(np.array([list(result.outputs[0].top_logprobs[0].values()) for result in results]))
    for base, outside, inside in outcomes:
        assert np.abs(outside - base).max() < 1e-5 < 1e-2 < np.abs(inside - base).max()


@pytest.mark.parametrize("chunk", [1, 3, 4, 7, 8, 9, 16, 64])
def test_no_key_is_evicted_while_a_query_can_see_it(gemma, chunk):
    llm = gemma.llm(chunk=chunk)

    def check_and_poison(launch, batch):
        [(request, _, stop)] = batch.chunks
        for (window, _), table in zip(Probe(llm).layout.groups, batch.page_tables, strict=True):
            assert not window or (table >= 0).sum() <= math.ceil((window + stop - request.committed - 2) / 4) + 1
        fill_free_pages(llm, 1e4)
        return launch(batch)

    Probe(llm).around_launch(check_and_poison)
    gemma.check(llm.generate(random_prompts(37), params(12)))
    assert llm.stats()["pages_in_use"] == 0


@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_what_the_pool_held_before_never_shows(gemma, junk):
    llm = gemma.llm()
    fill_free_pages(llm, junk)
    gemma.check(llm.generate(random_prompts(1, 3, 4, 5, 9), params(12)))


def test_padding_rows_write_nowhere(llama):
    llm = llama.llm(max_model_len=8, kv_cache_memory_bytes=6 * 4096)
    fill_free_pages(llm, np.nan)
    written_pages = set()

    def compare(launch, batch):
        before = np.array(pool(llm)[0])
        launched = launch(batch)
        changed = (before.view(np.uint32) != np.array(pool(llm)[0]).view(np.uint32)).any(axis=(1, 3))
        rows = zip(batch.page_tables[0].tolist(), batch.chunks, strict=True)
        intended = {(row[at // 4], at % 4) for row, chunk in rows for at in range(chunk.start, chunk.stop)}
        assert set(map(tuple, np.argwhere(changed).tolist())) == intended
        assert Bucket.holding(batch, Probe(llm).buckets).seqs > len(batch.chunks)
        written_pages.update(page for page, _ in intended)
        return launched

    Probe(llm).around_launch(compare)
    llama.check(llm.generate(random_prompts(2, 3, 3), params(4)))
    assert llm.stats()["num_pages"] - 1 in written_pages


def test_the_far_columns_of_page_tables_are_sent_only_with_a_batch_that_uses_them(gemma):
    sent = []

    def note(name, program, *arguments):
        if isinstance(name, Bucket):
            sent.append(isinstance(arguments[-1], np.ndarray))
        return program(*arguments)

    with near_columns(3), jax_setting("jax_enable_compilation_cache", False):
        llm = few_shapes(gemma.llm())
        Probe(llm).around_programs(note)
        gemma.check(llm.generate(random_prompts(2, 3), params(3 * Probe(llm).layout.page_size)))
    assert sent == [False] * (len(sent) - 2) + [True] * 2


def test_the_host_never_changes_a_buffer_that_jax_may_still_be_reading(gemma, monkeypatch):
    llm, sent, pack = gemma.llm(), [], Bucket.pack

    def remember(bucket, batch, **options):
        buffer, rare = pack(bucket, batch, **options)
        if batch is not None:  # The compiler packs an empty one, for its shape.
            sent.append((buffer, buffer.copy()))
        return buffer, rare

    monkeypatch.setattr(Bucket, "pack", remember)

    def scribble(launch, batch):
        launched = launch(batch)
        for array in (*batch.page_tables, batch.kv_lens):
            array[...] = 1
        return launched

    Probe(llm).around_launch(scribble)
    gemma.check(llm.generate(random_prompts(5, 9), params(200)))
    assert len(sent) == 200
    assert all(np.array_equal(buffer, as_sent) for buffer, as_sent in sent)


@pytest.mark.parametrize(("kv_cache_dtype", "decode_steps"), [("float32", 1), ("bfloat16", 3), ("float16", 1)])
@pytest.mark.slow
def test_a_step_updates_the_pool_in_place(gemma, kv_cache_dtype, decode_steps):
    """A copy of the pool would show as a new address, or as scratch memory the size of the pool."""
    budget = 2**25 if jax.default_backend() == "cpu" else 2**29  # A GPU's matmuls have scratch memory of their own.
    llm = gemma.llm(kv_cache_dtype=kv_cache_dtype, kv_cache_memory_bytes=budget, decode_steps=decode_steps)
    addresses, batches = [pages.unsafe_buffer_pointer() for pages in pool(llm)], []
    Probe(llm).around_launch(lambda launch, batch: batches.append(batch) or launch(batch))
    gemma.check(llm.generate(random_prompts(9), params(3)), atol=1e-4 if kv_cache_dtype == "float32" else 0.1)
    assert [pages.unsafe_buffer_pointer() for pages in pool(llm)] == addresses
    for batch in batches[:2]:
        compiled = Probe(llm).compiler.get(Bucket.holding(batch, Probe(llm).buckets))
        assert compiled.memory_analysis().temp_size_in_bytes < pool(llm)[0].nbytes / 2


def test_the_engine_recovers_from_a_failure_after_donation(gemma):
    llm = gemma.llm()
    llm.generate(random_prompts(5), params(2))

    def fail_after_decoding(name, program, *arguments):
        results = program(*arguments)
        if isinstance(name, Bucket) and name.kind is StepKind.DECODE:
            raise RuntimeError("lost")
        return results

    mend = Probe(llm).around_programs(fail_after_decoding)
    with pytest.raises(RuntimeError, match="lost"):
        llm.generate(random_prompts(5), params(8))
    assert llm.stats()["pages_in_use"] == 0
    mend()
    gemma.check(llm.generate(random_prompts(5, 11), params(8)))


@pytest.mark.parametrize(
    ("head_dim", "kv_heads", "dtype"), [(64, 1, "bfloat16"), (80, 3, "float16"), (96, 3, "float32")]
)
def test_the_pool_is_exactly_as_large_as_planned(gemma, head_dim, kv_heads, dtype):
    sizes = {"head_dim": head_dim, "num_key_value_heads": kv_heads, "num_attention_heads": 3}
    config = gemma.reference.config.to_dict() | sizes
    llm = gemma.llm(config=config, load_format="dummy", kv_cache_dtype=dtype, kv_cache_memory_bytes=2**23, page_size=16)
    planned = llm.stats()["kv_cache_memory_bytes"]
    assert sum(pages.on_device_size_in_bytes() for pages in pool(llm)) == planned
    assert 2**23 - page_bytes(llm) < planned <= 2**23


def test_a_budget_too_small_for_one_sequence(llama, caplog):
    with pytest.raises(ValueError, match=r"too small for one sequence.*max_model_len=32 would fit"):
        llama.llm(kv_cache_memory_bytes=8 * 4096, max_model_len=33)
    with pytest.raises(ValueError, match=r"too small for one sequence.*kv_cache_memory_bytes=4095"):
        llama.llm(kv_cache_memory_bytes=4095)
    llm = llama.llm(kv_cache_memory_bytes=8 * 4096)
    assert "max_model_len is 32" in caplog.text
    [result] = llm.generate(random_prompts(20), params(40))
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (12, "length")
