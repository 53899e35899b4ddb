"""Imports point one way, those inside functions included."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
# What each package may import, besides itself and the modules at the top.
CORE = {"runtime", "workers", "storage", "core"}
DATA = CORE | {"views", "formats"}
MAY_IMPORT = {
    "runtime": set(),
    "workers": {"runtime"},
    "storage": {"runtime", "workers"},
    "core": CORE,
    "views": CORE | {"order"},
    "order": CORE,
    "device": CORE,
    "formats": DATA,
    "augment": DATA,
    "writers": DATA | {"device"},
    "loader": DATA | {"device", "order"},
    "display": DATA | {"device", "loader"},
    "cli": DATA | {"loader", "display"},
}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "jaxdata").rglob("*.py")
}


def imports_of(module):
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module in FILES:
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in inner)


def test_packages_import_only_those_below_them():
    for module in FILES.keys() - {"jaxdata", "jaxdata.__main__"}:
        own = module.split(".")[1]
        used = {name.split(".")[1] for name in imports_of(module)} & MAY_IMPORT.keys()
        assert used <= MAY_IMPORT.get(own, set()) | {own}, module


def test_no_modules_import_each_other():
    graph = {module: set(imports_of(module)) for module in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)
