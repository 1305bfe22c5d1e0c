"""Imports run one way, a class name has one meaning, and heavy libraries load on first use."""

import ast
import graphlib
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import shardkit

BASE = {"errors", "option", "text", "progress", "storage", "format", "imaging", "plan"}
MAY_IMPORT = {
    "errors": {"text"},
    "storage": {"errors"},
    "imaging": {"errors", "text", "format", "storage"},
    "text": set(),
    "option": {"errors"},
    "progress": {"text"},
    "plan": {"errors"},
    "format": {"errors", "text", "storage"},
    "reading": BASE,
    "sources": BASE,
    "workers": {"errors", "text", "imaging", "storage"},
    "packing": BASE | {"sources", "workers"},
    "inspection": BASE | {"reading", "sources"},
    "bench": BASE | {"reading", "packing", "sources", "augment"},
    "cli": BASE | {"reading", "packing", "bench", "inspection"},
    "augment": {"imaging"},
    "__init__": BASE | {"reading", "packing", "augment"},
    "__main__": {"cli"},
}


def parsed_modules():
    """By the parts of their paths: ("reading", "decode", "__init__")."""
    root = Path(shardkit.__file__).parent
    paths = {path.relative_to(root).with_suffix("").parts: path for path in root.rglob("*.py")}
    return {name: ast.parse(path.read_text()) for name, path in paths.items()}


MODULES = parsed_modules()


def imported_names(tree):
    """Those inside functions and those for type checkers too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"a relative import of {node.module}"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def module_of(parts):
    found = [name for name in (parts, (*parts, "__init__")) if name in MODULES]
    return found[0] if found else module_of(parts[:-1])


def imports():
    for importer, tree in MODULES.items():
        for package, *parts in (name.split(".") for name in imported_names(tree)):
            if package == "shardkit":
                yield importer, module_of(tuple(parts))


def test_imports_run_one_way():
    assert not [(a, b) for a, b in imports() if b[0] not in MAY_IMPORT[a[0]] | {a[0]}]


def test_there_is_no_import_circle():
    graph = defaultdict(set)
    for importer, imported in imports():
        if importer != imported:
            graph[importer].add(imported)
    graphlib.TopologicalSorter(graph).prepare()


def test_a_class_name_has_one_meaning():
    homes = defaultdict(list)
    for module, tree in MODULES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert not {name: found for name, found in homes.items() if len(found) > 1}


def test_the_command_line_starts_without_heavy_libraries():
    heavy = {"torch", "ray", "webdataset", "fsspec", "pyarrow", "lmdb", "scipy", "matplotlib"}
    code = f"import sys, shardkit.cli; assert not (found := {heavy} & set(sys.modules)), found"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
