"""Turns what a user names, a folder or a Hugging Face hub id, into a local folder."""

import os
from collections.abc import Sequence
from pathlib import Path

Source = str | os.PathLike[str]


def is_local(source: Source) -> bool:
    name = os.fspath(source)
    return not isinstance(source, str) or name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists()


def fetch(source: Source, files: Sequence[str], revision: str | None = None) -> Path:
    """The folder of `source`. For a hub id, those of `files` that it has are downloaded first."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ValueError(f"expected a folder or a Hugging Face hub id, got {source!r}")
    if "://" in os.fspath(source):
        raise ValueError(f"{source} is a URI: pass a local folder or a Hugging Face hub id")
    if is_local(source):
        folder = Path(source).expanduser()
        if not folder.exists():
            raise FileNotFoundError(f"the folder {folder} does not exist")
        if not folder.is_dir():
            raise NotADirectoryError(f"{folder} is a file: pass the folder that holds it")
        if revision is not None:
            raise ValueError(f"revision applies to hub ids, and {folder} is a folder")
        return folder

    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(str(source), revision=revision, allow_patterns=list(files)))
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{str(source)!r} is not a folder, and the Hugging Face hub did not supply it ({type(error).__name__}: "
            f"{cause}). Check the name; a gated or private model needs HF_TOKEN"
        ) from error
