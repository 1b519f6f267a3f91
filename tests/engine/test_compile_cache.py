import jax
import pytest

from transom.engine.compile_cache import enable_compile_cache


@pytest.fixture(autouse=True)
def _restore_setting():
    before = jax.config.jax_compilation_cache_dir
    yield
    jax.config.update("jax_compilation_cache_dir", before)


def test_a_cache_that_the_user_configured_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jax.config.update("jax_compilation_cache_dir", "theirs")
    enable_compile_cache()
    assert (jax.config.jax_compilation_cache_dir, list(tmp_path.iterdir())) == ("theirs", [])


def test_an_unwritable_folder_only_warns(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    jax.config.update("jax_compilation_cache_dir", None)
    enable_compile_cache()
    assert jax.config.jax_compilation_cache_dir is None
    assert "is not writable" in caplog.text
