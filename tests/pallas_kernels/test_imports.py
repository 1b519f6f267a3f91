"""The import rules within `pallas_kernels`, read from its source so that they hold on any version of JAX."""

import ast
import graphlib
from pathlib import Path

from transom import pallas_kernels

ROOT = Path(pallas_kernels.__file__).parent
OPERATIONS = {"attention", "kv_write", "linear", "moe", "ssm", "training_attention"}
MODULES = {path.relative_to(ROOT).with_suffix("").parts: path for path in ROOT.rglob("*.py") if path.stem != "__init__"}


def imports_of(module):
    """Returns the modules of the package that this one imports, at its top or within a function."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(pallas_kernels.__name__):
            source = tuple(node.module.split(".")[2:])
            found |= {source} if source in MODULES else {(*source, alias.name) for alias in node.names}
    return found


IMPORTS = {module: imports_of(module) for module in MODULES}


def test_only_an_operation_imports_its_own_modules():
    edges = [(module, other) for module in IMPORTS for other in IMPORTS[module] if other[0] in OPERATIONS]
    # The one exception lets a batch-invariant training pass run the sampler's own attention.
    between = [(module, other) for module, other in edges if module[0] != other[0]]
    assert between == [(("training_attention", "api"), ("attention", "api"))]


def test_there_is_no_import_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(MODULES)
