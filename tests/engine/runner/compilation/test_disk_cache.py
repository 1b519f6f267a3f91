"""The compile cache looks after itself."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from tests.engine.cli.test_main import MODEL
from tests.support.shapes import jax_setting, lowered_by
from tests.support.tiny import params, random_prompts
from transom.engine.runner.compilation.disk_cache import compile_cache_folder


def entries(cache):
    return sorted(cache.glob("*.xz"))


def start(tiny, **options):
    return lowered_by(lambda: tiny.llm(load_format="dummy", **options).close())


def test_a_second_engine_traces_nothing_and_damaged_entries_heal(llama, cache, caplog):
    def answer():
        with llama.llm() as llm:
            llama.check(llm.generate(random_prompts(9), params(1)))

    everything = ["allocate", "allocate_logits_state", "prefill", "redraw"]
    assert [lowered_by(answer), lowered_by(answer)] == [everything, []]
    truncated, flipped, swapped, emptied = entries(cache)
    emptied.write_bytes(b"")
    swapped.write_bytes(truncated.read_bytes())
    truncated.write_bytes(truncated.read_bytes()[:-100])
    contents = bytearray(flipped.read_bytes())
    contents[len(contents) // 2] ^= 1
    flipped.write_bytes(contents)
    assert [lowered_by(answer), lowered_by(answer)] == [everything, []]
    assert caplog.records == []


def test_what_another_user_could_have_written_is_not_read(llama, cache, caplog):
    start(llama)
    [entry] = entries(cache)
    assert (cache.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.chmod(0o666)
    assert [start(llama), start(llama)] == [["allocate"], []]
    cache.chmod(0o775)
    assert start(llama) == start(llama) == ["allocate"]
    assert f"another user could write to {cache}" in caplog.text


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_folder_is_not_read(llama, cache):
    start(llama)
    os.chown(cache, 12345, -1)
    assert start(llama) == ["allocate"]


def test_the_least_recently_used_entries_go_at_the_limit(llama, cache):
    for seqs in (2, 3, 2):
        start(llama, max_num_seqs=seqs)
    partial = cache / "crashed.partial"
    partial.write_bytes(bytes(100))
    os.utime(partial, (0, 0))
    limit = int(2.5 * max(entry.stat().st_size for entry in entries(cache)))
    with jax_setting("jax_compilation_cache_max_size", limit):
        start(llama, max_num_seqs=4)
        assert (len(entries(cache)), partial.exists()) == (2, False)
        assert [start(llama, max_num_seqs=seqs) for seqs in (2, 4, 3)] == [[], [], ["allocate"]]


def test_jaxs_switch_turns_it_off(llama, cache):
    with jax_setting("jax_enable_compilation_cache", False):
        assert start(llama) == start(llama) == ["allocate"]
    assert not cache.exists()


def test_by_default_it_has_its_own_folder_and_leaves_jaxs_cache_off(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with jax_setting("jax_compilation_cache_dir", None):
        start(llama)
        assert jax.config.jax_compilation_cache_dir is None
    assert len(entries(tmp_path / "transom" / "programs")) == 1
    with jax_setting("jax_compilation_cache_dir", "gs://bucket/cache"):
        assert compile_cache_folder() == tmp_path / "transom" / "programs"


def test_a_folder_that_cannot_be_made_only_warns(llama, cache, caplog):
    cache.parent.touch()
    assert start(llama) == ["allocate"]
    assert "Compiled programs will not be kept" in caplog.text


@pytest.mark.slow
def test_processes_share_it_beside_jaxs_own_cache(python, tmp_path):
    """The programs must stay out of JAX's cache: one that came from there would be stored without its kernels."""
    env = {"JAX_COMPILATION_CACHE_DIR": tmp_path / "shared", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}

    def generate(hash_seed):
        flags = ["--model", MODEL, "--temperature", 0]
        done = python(
            "-m", "transom", "generate", "a b", *flags, env=env | {"JAX_LOG_COMPILES": 1, "PYTHONHASHSEED": hash_seed}
        )
        assert done.returncode == 0, done.stderr
        return done.stdout, "transom_prefill" in done.stderr

    with ThreadPoolExecutor() as threads:
        (answer, _), (other, _) = threads.map(generate, range(2))
    assert generate(2) == (other, False)
    for entry in entries(tmp_path / "shared" / "transom"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert [generate(3), generate(4)] == [(answer, True), (answer, False)]
