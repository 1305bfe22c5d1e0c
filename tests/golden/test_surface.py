"""The public surface, a line for each thing that a program may rely on.

A line may be added to surface.txt, but never changed or removed. To add what is new, run this file:
`PYTHONPATH=tests python tests/golden/test_surface.py`.
"""

import dataclasses
import inspect
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import typer
from support.pictures import encode, picture

import shardkit
from shardkit.cli import app
from shardkit.packing.options import PackOptions

GOLDEN = Path(__file__).with_name("surface.txt")
INTERNAL = {"views", "shape"}  # how the reader asks a crop for its geometry


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if not parameter.name.startswith(("_", "self")):
            where = f" at {place}" * (parameter.kind == parameter.POSITIONAL_OR_KEYWORD)
            yield f"{name}({parameter.replace(annotation=parameter.empty)}){where}"


def python_lines():
    yield f"IMAGENET = {shardkit.IMAGENET}"
    yield from (f"pack({each.name}={each.default!r})" for each in dataclasses.fields(PackOptions))
    for name in shardkit.__all__:
        value = getattr(shardkit, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            bases = [base.__name__ for base in value.__mro__[1:-2]]  # up to Exception
            yield from (f"{name} is a {base}" for base in bases if not base.startswith("_"))
        elif callable(value):
            yield from parameters(name, value)
            for member, thing in vars(value).items():
                if not member.startswith("_") and member not in INTERNAL:
                    yield f"{name}.{member}"
                    yield from parameters(f"{name}.{member}", thing) if callable(thing) else ()


def flag_lines():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield from (
                f"shardkit {name} {flag}" for flag in parameter.opts + parameter.secondary_opts
            )


def keys(name, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{name}.{key}"
            yield from keys(f"{name}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from keys(f"{name}[]", inner)


def json_lines(scratch):
    def run(command, *arguments):
        words = [sys.executable, "-m", "shardkit", command, *arguments, "--json"]
        done = subprocess.run(words, capture_output=True, timeout=200)
        return keys(f"{command} --json ", json.loads(done.stdout))

    source, packed, tars = scratch / "source", scratch / "packed", scratch / "tars"
    for i in range(8):
        (source / str(i % 2)).mkdir(parents=True, exist_ok=True)
        (source / str(i % 2) / f"{i}.jpg").write_bytes(encode(picture(40, 30, i)) if i else b"")
    yield from run("pack", source, packed)
    yield from keys("pack() ", dataclasses.asdict(shardkit.pack(source, packed)))
    yield from run("info", packed)
    yield from run("export", packed)
    yield from run("bench-io", source, packed, "--seconds", "0.2", "--epochs", "1")
    yield from run("bench-io", packed, "--seconds", "0.1", "--recipe", "rand_augment")
    with shardkit.Reader(packed, 2) as reader:
        next(iter(reader))
        yield from keys("stats() ", reader.stats())
        yield from keys("state_dict() ", reader.state_dict())
    shard = packed / "shard-000000.tar"
    tars.mkdir()
    (tars / shard.name).write_bytes(shard.read_bytes())
    yield from run("index", tars)
    shard.write_bytes(shard.read_bytes()[:-4000])
    yield from run("verify", packed)


def surface(scratch):
    return {*python_lines(), *flag_lines(), *json_lines(scratch)}


def test_the_public_surface_is_as_pinned(tmp_path):
    pinned, found = set(GOLDEN.read_text().splitlines()), surface(tmp_path)
    assert not pinned - found, "programs that rely on these would break"
    assert not found - pinned, "these are new: pin them, as this file's docstring says"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lines = surface(Path(folder)) | set(GOLDEN.read_text().splitlines())
    GOLDEN.write_text("".join(f"{line}\n" for line in sorted(lines)))
