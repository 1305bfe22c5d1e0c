import contextlib
import inspect
import json
from pathlib import Path

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from packing.support import class_folder, run_pack

from shardkit import Dataset, PackResult, UsageError, pack
from shardkit.cli import app
from shardkit.option import flag
from shardkit.packing.config import read_config
from shardkit.packing.options import OPTIONS, PackOptions

ROOT = Path(__file__).parents[2]
EXPECTED = {"size": 20, "shard_size": 2_000_000, "shuffle": False}


@pytest.mark.parametrize(
    ("text", "size"), [("256MB", 256e6), ("1.5 GiB", 1.5 * 2**30), ("64k", 64e3), (5000, 5000)]
)
def test_sizes(text, size):
    assert PackOptions(shard_size=text).shard_size == size


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"size": -1}, "--size must be a whole number from 0"),
        ({"size": True}, "--size"),
        ({"quality": 0.9}, "--quality"),
        ({"format": "gif"}, "jpeg, png, webp"),
        ({"interpolation": "cubic"}, "bicubic"),
        ({"shard_size": "256"}, "with its unit"),
        ({"shuffle": "perhaps"}, "true or false"),
        ({"classes": ["a"]}, "--classes must be a path"),
        ({"qualty": 80}, "Did you mean 'quality'"),
        ({"overwrite": True, "repair": True}, "exclude each other"),
        ({"workers": 0, "ray_address": "auto"}, "--ray-address"),
    ],
)
def test_wrong_options_are_named_before_anything_is_touched(tmp_path, options, words):
    with pytest.raises(UsageError, match=words):
        pack(tmp_path / "source", tmp_path / "dest", **options)
    assert not (tmp_path / "dest").exists()


def test_every_option_is_a_documented_flag():
    parameters = typer.main.get_command(app).commands["pack"].params
    manual = (ROOT / "docs/packing.md").read_text()
    for name in OPTIONS:
        assert any(flag(name) in parameter.opts for parameter in parameters)
        assert flag(name) in manual


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.toml", b'size = 20\nshard-size = "2MB"\nshuffle = false'),
        ("a.TOML", b'\xef\xbb\xbfSize = 20\r\nshard_size = "2 mb"\r\nno-shuffle = true\r\n'),
        ("a.yaml", b"# caf\xc3\xa9\nsize: 020\nshard size: 2MB\nshuffle: no\nformat:"),
        ("a.yml", "size: 20\nshard-size: 2MB\nshuffle: False".encode("utf-16")),
        ("a.json", b'{"size": "20", "--shard-size": 2000000, "shuffle": false}'),
    ],
)
def test_configs_as_people_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_config(tmp_path / name) == EXPECTED


def test_a_config_in_a_code_page_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_bytes(b"label-column: cat\xe9gorie")
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        read_config(tmp_path / "a.yaml")


def test_a_config_takes_the_negative_flags(tmp_path):
    (tmp_path / "a.toml").write_text("no-shuffle = true\nno-parallel-reads = true")
    assert read_config(tmp_path / "a.toml") == {"shuffle": False, "parallel_reads": False}


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.toml", "sise = 20", "no option 'sise'"),
        ("a.toml", "size = ", "line 1|end of document"),
        ("a.yaml", "size: 20\nsize: 30", "twice"),
        ("a.yaml", "size: [1, 2]", "line 1"),
        ("a.yaml", "just words", "size: 256"),
        ("a.json", '{"size": 20, "Size": 30}', "twice"),
        ("a.json", "[]", "an object"),
        ("a.ini", "size=20", "must be named"),
    ],
)
def test_a_wrong_config_is_named(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=f"{name}.*({words})"):
        read_config(tmp_path / name)


PIECES = [*OPTIONS, *' :="[]{},\n-#&*!\\\0é', "20", "true", "null", "!!bool x", "1e999", "2MB"]


@given(st.sampled_from(["toml", "yaml", "json"]), st.lists(st.sampled_from(PIECES), max_size=12))
def test_any_config_is_read_or_refused(tmp_path_factory, suffix, pieces):
    path = tmp_path_factory.getbasetemp() / f"fuzz.{suffix}"
    path.write_text("".join(pieces))
    with contextlib.suppress(UsageError):
        assert set(read_config(path)) <= set(OPTIONS)


def test_flags_override_a_config_whose_paths_are_its_own(tmp_path):
    source, config = class_folder(tmp_path / "source"), tmp_path / "settings/pack.toml"
    config.parent.mkdir()
    config.write_text('size = 20\nquality = 50\nshuffle = false\nclasses = "names.txt"')
    (config.parent / "names.txt").write_text("eel\ndog\ncat\n")
    assert run_pack(source, tmp_path / "out", "--config", config, "--size=0").returncode == 0
    options = json.loads((tmp_path / "out/manifest.json").read_text())["origin"]["options"]
    assert (options["size"], options["quality"], options["shuffle"]) == (0, 50, False)
    assert list(Dataset(tmp_path / "out").classes) == ["eel", "dog", "cat"]


def test_every_option_is_a_typed_keyword_with_its_default():
    parameters = inspect.signature(pack).parameters
    for name in OPTIONS:
        assert parameters[name].default == getattr(PackOptions, name)
        assert parameters[name].annotation is not inspect.Parameter.empty
        assert f"{name}: " in pack.__doc__


def test_an_argument_overrides_a_config_even_with_the_default_value(tmp_path):
    source, config = class_folder(tmp_path / "source", 3), tmp_path / "pack.toml"
    config.write_text("size = 20\nquality = 50\nseed = 7")
    result = pack(source, tmp_path / "out", config=config, size=256, seed=None, shuffle=False)
    options = json.loads((tmp_path / "out/manifest.json").read_text())["origin"]["options"]
    assert [options[name] for name in ("size", "quality", "seed", "shuffle")] == [256, 50, 7, False]
    assert isinstance(result, PackResult)


@pytest.mark.parametrize("size", [256, 512, 0])
def test_the_ready_configs(tmp_path, size):
    source = class_folder(tmp_path / "source", 1, size=(600, 600))
    for split, kept in ("train", size or 600), ("val", 600):
        pack(source, tmp_path / split, config=ROOT / f"configs/imagenet-{size or 'originals'}.toml")
        assert Dataset(tmp_path / split)[0].image().shape == (kept, kept, 3)
