"""The compile cache: serialised executables on disk, which spare a later start the tracing as well as the compiler.

Entries hold machine code and pickles, so they are read only from a folder that no other user can write to. Processes
share the folder without a lock: an entry appears whole or not at all, and any of them may be deleted at any time.
"""

import contextlib
import logging
import lzma
import os
import pickle
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from transom.engine.runner.compilation.moving import load_moved
from transom.engine.runner.devices import Devices
from transom.pallas_kernels.tuning.cache import cache_folder

logger = logging.getLogger("transom")

_DEFAULT_MAX_BYTES = 2**31
# Every layer repeats the same kernels, megabytes apart. Only a large dictionary finds that.
_COMPRESSION = [{"id": lzma.FILTER_LZMA2, "preset": 0, "dict_size": 2**23}]


def compile_cache_folder() -> Path | None:
    """Returns the cache's folder, which lies within JAX's if the user has configured a local one. None if it is off."""
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"] or settings["jax_compilation_cache_max_size"] == 0:
        return None
    configured = settings["jax_compilation_cache_dir"]
    if configured and "://" not in configured:
        return Path(configured).expanduser().absolute() / "transom"
    return cache_folder() / "programs"


class DiskCache:
    """The executables in one folder, by key. The least recently used ones go when it outgrows its limit."""

    def __init__(self, folder: Path, devices: Devices) -> None:
        self._folder = folder
        self._devices = devices

    @classmethod
    def open(cls, devices: Devices) -> "DiskCache | None":
        """Returns the cache, or None if it is off or cannot be used."""
        # Processes tune a program together, so one that found it in a cache of its own would leave the others waiting.
        if devices.spans_processes:
            return None
        try:
            folder = compile_cache_folder()
            if folder is None:
                return None
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            _check_private(folder, folder.stat())
        except (OSError, RuntimeError) as error:  # The latter if the user has no home folder.
            logger.warning("Compiled programs will not be kept: %s", error)
            return None
        return cls(folder, devices)

    def __contains__(self, key: str) -> bool:
        return self._path(key).exists()

    def load(self, key: str) -> jax.stages.Compiled | None:
        """Returns the executable that is stored under `key`, or None if there is none that can be used."""
        devices = self._devices.all
        here = {"backend": devices[0].client, "execution_devices": devices}
        return self._load(key, lambda parts: serialize_executable.deserialize_and_load(*parts, **here))

    def load_onto(self, key: str, others: Devices) -> jax.stages.Compiled | None:
        """Returns the same for another replica's devices."""
        return self._load(key, lambda parts: load_moved(parts, [each.id for each in self._devices.all], others.all))

    def _load(self, key: str, deserialize: Callable[[Any], jax.stages.Compiled]) -> jax.stages.Compiled | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                _check_private(path, os.fstat(file.fileno()))
                stored_key, parts = pickle.loads(lzma.decompress(file.read()))  # The format has a checksum.
            if stored_key != key:
                raise ValueError("it holds another program")
            compiled = deserialize(parts)
        except FileNotFoundError:
            return None
        except Exception as error:  # Whatever is wrong with it, the entry is replaced once the program is compiled.
            logger.info("%s cannot be used: %s", path, error)
            return None
        with contextlib.suppress(OSError):  # The folder may be read-only, as in a container's image.
            os.utime(path)
        return compiled

    def compile(self, lowered: jax.stages.Lowered, options: dict[str, Any]) -> jax.stages.Compiled:
        """Compiles a program. On a GPU, all programs share XLA's autotuning results, which are kept here too."""
        if self._devices.platform != "gpu" or not os.access(self._folder, os.W_OK):
            return lowered.compile(options)
        results = self._folder / "autotuning"
        try:
            return lowered.compile(options | {"xla_gpu_per_fusion_autotune_cache_dir": str(results)})
        except jax.errors.JaxRuntimeError:
            compiled = lowered.compile(options)
            shutil.rmtree(results, ignore_errors=True)  # It works without them, so they may be damaged.
            return compiled

    def save(self, key: str, compiled: jax.stages.Compiled) -> None:
        """Stores an executable, if it can be serialised and there is room on the disk."""
        try:
            contents = pickle.dumps((key, serialize_executable.serialize(compiled)))
        except Exception as error:  # Such as for a user's model that calls back into Python.
            logger.info("A compiled program cannot be kept: %s", error)
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".partial", delete=False) as file:
                file.write(lzma.compress(contents, filters=_COMPRESSION))
            Path(file.name).replace(self._path(key))
            self._evict()
        except OSError as error:
            logger.warning("A compiled program was not kept in %s: %s", self._folder, error.strerror)

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.xz"

    def _evict(self) -> None:
        """Deletes the oldest files beyond the limit. That takes in any partial ones that a crash left."""
        limit: Any = jax.config.values["jax_compilation_cache_max_size"]
        room = limit if limit > 0 else _DEFAULT_MAX_BYTES
        for _, size, path in sorted(self._files(), reverse=True):
            room -= size
            if room < 0:
                path.unlink(missing_ok=True)

    def _files(self) -> Iterator[tuple[int, int, Path]]:
        """Yields each file's time of last use, its size and its path."""
        for folder, _, names in os.walk(self._folder):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    status = Path(folder, name).stat()
                    yield status.st_mtime_ns, status.st_size, Path(folder, name)


def _check_private(path: Path, status: os.stat_result) -> None:
    """Raises unless the file or folder is ours or root's, and nobody else may write to it."""
    if os.name == "posix" and (
        status.st_uid not in (os.geteuid(), 0) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    ):
        raise PermissionError(f"another user could write to {path}")
