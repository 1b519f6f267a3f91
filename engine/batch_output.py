"""A file of results, one JSON object a line, that a killed job can resume."""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from transom.engine.batch_input import InputFile

FORMAT_VERSION = 1
_RECORD_START = b'{"line": '
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # Some readers split at these too.


class OutputFile:
    """Every record names its job, by digests of the input and the settings, so the file needs no header."""

    def __init__(self, path: Path, file: BinaryIO, source: InputFile, settings: dict[str, Any]) -> None:
        self._path = path
        self._file = file
        numbered = b"".join(b"%d %s\n" % item for item in source.lines.items())
        self._job = {
            "format_version": FORMAT_VERSION,
            "input": _digest(b"%d\n" % source.is_json + numbered),
            "settings": _digest(json.dumps(settings, sort_keys=True).encode()),
        }
        self.failed: dict[int, bool] = {}  # For each line that has its record.
        self.max_model_len: int | None = None  # It may follow from the memory at hand, and it can cut answers short.

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path, source: InputFile, settings: dict[str, Any], *, resume: bool) -> Iterator["OutputFile"]:
        existed = os.path.lexists(path)
        if existed and not resume:
            raise FileExistsError(f"{path} already exists: pass --resume to continue it, or name a new file")
        if existed and not path.is_file():
            raise ValueError(f"cannot resume {path}: it is not a file")
        with path.open("r+b" if existed else "x+b", buffering=0) as file:
            _lock(file, path)
            output = cls(path, file, source, settings)
            output._read_records()
            try:
                yield output
            finally:
                if not existed and file.tell() == 0:  # So that the corrected command needs no --resume.
                    path.unlink()

    def write(self, number: int, id: Any, fields: dict[str, Any]) -> None:
        job = self._job | {"max_model_len": self.max_model_len}
        record = json.dumps({"line": number, "id": id, **fields, "job": job}, ensure_ascii=False)
        data = record.translate(_LINE_BREAKS).encode(errors="backslashreplace") + b"\n"
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise OSError(f"cannot write {self._path}: {error.strerror}; --resume continues from here") from None
        self.failed[number] = "error" in fields

    def _read_records(self) -> None:
        """Changes the file only once all of it has passed."""
        end = 0
        with self._path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.endswith(b"\n") and _RECORD_START.startswith(line.rstrip(b"\0")[: len(_RECORD_START)]):
                    break  # It was torn.
                if line.strip():
                    self._check(number, line)
                end += len(line)
        self._file.truncate(self._file.seek(end))

    def _check(self, number: int, line: bytes) -> None:
        try:
            record = json.loads(line)
            job = {name: record["job"][name] for name in self._job}
            self.failed[record["line"]] = "error" in record
            self.max_model_len = record["job"].get("max_model_len")
        except (ValueError, RecursionError, KeyError, TypeError):
            raise ValueError(f"cannot resume {self._path}: its line {number} is not a result of Transom's") from None
        causes = {"format_version": "in an unknown format", "input": "for another input"}
        for name, cause in (causes | {"settings": "with another model or other settings"}).items():
            if job[name] != self._job[name]:
                raise ValueError(f"cannot resume {self._path}: it was written {cause}")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another process is writing {path}") from None
        except OSError:  # Some network file systems have no locks.
            pass
