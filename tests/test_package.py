import ast
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "pallas_kernels": set(),
    "kvcache": {"pallas_kernels"},
    "models": {"pallas_kernels"},
    "engine": {"pallas_kernels", "kvcache", "models"},
    "integrations": {"models", "engine"},
}
_DEVICE_SIDE = {"api", "sampling", "forward", "speculative"}
# What each sub-package may import from its own top-level folder. "" stands for the modules at the top of that folder.
PARTS_MAY_IMPORT = {
    "engine.api": set(),
    "engine.text": {"api"},
    "engine.sampling": {"api"},
    "engine.scheduling": {"api"},
    "engine.forward": {"api", "sampling"},
    "engine.speculative": {"api", "sampling", "forward"},
    "engine.runner": _DEVICE_SIDE | {"scheduling.batch", "scheduling.sequence"},
    "engine.frontend": {"api", "text", "scheduling.sequence"},
    "engine.replicas": {"api"},
    "engine.server": {"api", "text", "frontend", "core"},
    "engine.in_jit": _DEVICE_SIDE | {"text", "build"},
    "engine.": _DEVICE_SIDE | {"text", "scheduling", "runner", "frontend", "replicas"},
    "models.": set(),
    "models.layers": {""},
    "models.families": {"", "layers"},
    "models.drafters": {"", "layers", "families"},
    "models.checkpoint.readers": {""},
}
PUBLIC = {
    "transom": {"LLM", "SamplingParams", "RequestOutput", "CompletionOutput", "load", "save", "__version__"}
    | {"CompletionDelta", "Generation", "add_lora", "generate", "logprobs"}
    | {"DraftContext", "DraftModel", "Eagle3", "Medusa", "NGram", "Proposer", "MTP", "Suffix"}
    | {"Logprob", "StructuredOutputsParams"},
    "transom.pallas_kernels": {"QKNorm", "Rope", "ScaledPages", "paged_attention"},
    "transom.kvcache": {"BlockTable", "Reservation", "allocate_pages", "copy_pages", "rotate_and_write", "write_pages"},
    "transom.models": {"Attend", "CausalLM", "Registry", "add_lora", "load", "save"},
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    names = [name for path in (ROOT / package).rglob("*.py") for name in imported_names(path)]
    ours = {name[1] for name in names if name[0] == "transom" and len(name) > 1}
    assert ours == MAY_IMPORT[package] | {package}
    assert not {name[0] for name in names} & {"torch", "optax"}


def modules_of(part):
    """A part is a folder or a module. With a final dot, it is the modules at the top of a folder, but `__init__`."""
    path = ROOT / part.replace(".", "/")
    if part.endswith("."):
        return [each for each in path.glob("*.py") if each.stem != "__init__"]
    return list(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]


@pytest.mark.parametrize("part", PARTS_MAY_IMPORT)
def test_each_part_imports_only_the_parts_below_it(part):
    package, _, own = part.partition(".")
    allowed = PARTS_MAY_IMPORT[part] | {own}
    if "" in allowed:
        allowed |= {path.stem for path in modules_of(f"{package}.")}
    assert modules_of(part)
    broken = [
        f"{path.relative_to(ROOT)} imports {'.'.join(name)}"
        for path in modules_of(part)
        for name in imported_names(path)
        if name[:2] == ["transom", package] and not any(".".join(name[2:end]) in allowed for end in (3, 4))
    ]
    assert not broken


def test_plain_values_need_jax_only_to_read_a_key():
    users = {
        path.stem for path in modules_of("engine.api") for name in imported_names(path) if name[0] in ("jax", "flax")
    }
    assert users == {"seeds"}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_are_deliberate(name):
    module = importlib.import_module(name)
    assert set(module.__all__) == PUBLIC[name] <= set(dir(module))
