"""Loads a checkpoint's tokenizer through transformers, which is imported only when there is one."""

import importlib
import json
import logging
import os
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from transom.models.side_files import CONFIG, TEMPLATE_FOLDER, SideFiles

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


def load_tokenizer(files: SideFiles) -> "PreTrainedTokenizerFast":
    """Returns transformers' tokenizer for a checkpoint's files. It never runs code from the checkpoint."""
    transformers = _import_transformers()
    contents = files.tokenizer_files
    if "tokenizer.json" in contents:
        # AutoTokenizer would rebuild the tokenizer from a class of its own, which can disagree with the file.
        loader = transformers.PreTrainedTokenizerFast
    else:
        loader = transformers.AutoTokenizer
        contents[CONFIG] = files.get(CONFIG) or b"{}"
    settings = files.json("tokenizer_config.json")
    processor_template = files.json("chat_template.json").get("chat_template")
    if processor_template and not settings.get("chat_template"):
        contents["tokenizer_config.json"] = json.dumps(settings | {"chat_template": processor_template}).encode()

    with tempfile.TemporaryDirectory() as folder:
        SideFiles().updated({name: _as_utf8(name, data) for name, data in contents.items()}).write(Path(folder))
        try:
            tokenizer = loader.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        except Exception as error:  # tokenizers raises the base class.
            names = ", ".join(files.tokenizer_files)
            reason = str(error).replace(f"{folder}/", "")
            raise ValueError(f"the tokenizer cannot be read from {names}: {reason}") from error
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerFast):
        raise ValueError(f"{type(tokenizer).__name__} has no form in the tokenizers library: add a tokenizer.json")
    if tokenizer.backend_tokenizer.get_vocab_size() <= len(tokenizer.added_tokens_decoder) and CONFIG in contents:
        # A class that does not find its own files starts from an empty vocabulary.
        raise ValueError(f"{type(tokenizer).__name__} finds no vocabulary in {', '.join(files.tokenizer_files)}")
    # A saved truncation or padding setting would silently change prompts.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def with_chat_template(files: SideFiles, template: str | os.PathLike[str]) -> SideFiles:
    """Returns the files with one chat template in place of theirs. It is Jinja's text, or the path of a file."""
    if not isinstance(template, str | os.PathLike):
        raise ValueError(f"chat_template must be a template or the path of one, got {type(template).__name__}")
    if not files.has_tokenizer:
        raise ValueError("chat_template needs a tokenizer, and the checkpoint has none")
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        data = template.encode()
    else:
        data = _as_utf8("chat_template.jinja", Path(template).read_bytes())
    if b"{{" not in data and b"{%" not in data:
        raise ValueError(f"{template} holds no Jinja template")
    named = [name for name in files.tokenizer_files if name.startswith(TEMPLATE_FOLDER)]
    return files.updated({**dict.fromkeys([*named, "chat_template.json"]), "chat_template.jinja": data})


def _as_utf8(name: str, data: bytes) -> bytes:
    """Returns a text file as UTF-8 without a BOM, which is all that transformers reads."""
    if not name.endswith((".json", ".jinja", ".txt")):
        return data
    try:
        return data.decode(json.detect_encoding(data)).encode()
    except UnicodeError as error:
        raise ValueError(f"{name} is not Unicode text: {error}") from None


def _import_transformers() -> ModuleType:
    """Imports transformers without its advice to install PyTorch, which Transom does not need."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_wanted)
    try:
        importlib.import_module("transformers")
    finally:
        logger.removeFilter(is_wanted)
    # It replaces its own module while it loads, so a thread that waited for another's import was given the empty one.
    return sys.modules["transformers"]
