"""Renders a checkpoint's chat template in a sandbox, with the conveniences that transformers offers it."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from transom.models.files import SideFiles

Message = Mapping[str, Any]
_TOOL_ROLES = ("tool", "ipython")  # Their content may be any JSON value.


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    # Jinja's own filter escapes HTML and sorts keys, which is not what the models were trained on.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment.from_string(source)


def find_templates(files: SideFiles) -> dict[str, str]:
    """The checkpoint's templates by name, from whichever file its version of transformers wrote."""
    if (data := files.get("chat_template.jinja")) is not None:
        return {"default": data.decode("utf-8-sig")}
    found = files.json("tokenizer_config.json").get("chat_template") or files.json("chat_template.json").get(
        "chat_template"
    )
    if isinstance(found, list):
        return {entry.get("name"): entry.get("template") for entry in found}
    return {"default": found} if found else {}


def check_messages(messages: Sequence[Message]) -> list[Message]:
    """The messages, with each content that is a list of text parts joined into a string."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError("a conversation must be a non-empty list of {'role': ..., 'content': ...} messages")
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(f"message {index} must be a dict with a 'role'")
        content = message.get("content")
        if isinstance(content, list) and all(
            isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
        ):
            message = {**message, "content": "".join(part["text"] for part in content)}
        elif not (isinstance(content, str) or message.get("tool_calls") or message["role"] in _TOOL_ROLES):
            raise ValueError(f"the 'content' of message {index} must be text")
        checked.append(message)
    return checked


def render(templates: Mapping[str, str], variables: Mapping[str, Any]) -> str:
    source = (variables["tools"] and templates.get("tool_use")) or templates.get("default")
    if not source:
        raise ValueError("the tokenizer has no chat template: use generate with a prompt of your own")
    try:
        return _compile(source).render(variables)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ValueError(f"the chat template failed: {error}") from error
