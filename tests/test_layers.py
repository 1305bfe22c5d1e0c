"""Imports run one way, and heavy libraries load on first use."""

import ast
import subprocess
import sys
from pathlib import Path

import shardkit

BASE = {"errors", "option", "text", "progress", "storage", "format", "imaging", "plan"}
MAY_IMPORT = {
    "errors": {"text"},
    "storage": {"errors"},
    "imaging": {"errors", "format"},
    "text": set(),
    "option": {"errors"},
    "progress": {"text"},
    "plan": {"errors"},
    "format": {"errors", "text", "storage"},
    "reading": BASE,
    "sources": BASE,
    "workers": {"errors", "text", "imaging"},
    "packing": BASE | {"sources", "workers"},
    "inspection": BASE | {"reading", "sources"},
    "bench": BASE | {"reading", "packing", "sources", "augment"},
    "cli": BASE | {"reading", "packing", "bench", "inspection"},
    "augment": {"imaging"},
    "__init__": BASE | {"reading", "packing", "augment"},
    "__main__": {"cli"},
}


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, *rest in (name.split(".") for name in names):
            if package == "shardkit":
                yield rest[0] if rest else "__init__"


def test_imports_run_one_way():
    root = Path(shardkit.__file__).parent
    wrong = []
    for path in root.rglob("*.py"):
        layer = path.relative_to(root).with_suffix("").parts[0]
        allowed = MAY_IMPORT[layer] | {layer}
        wrong += [(str(path), other) for other in imported_layers(path) if other not in allowed]
    assert not wrong


def test_the_command_line_starts_without_heavy_libraries():
    heavy = {"torch", "ray", "webdataset", "fsspec", "pyarrow", "lmdb", "scipy", "matplotlib"}
    code = f"import sys, shardkit.cli; assert not (found := {heavy} & set(sys.modules)), found"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
