"""Options from a TOML, YAML or JSON file.

The parsers are asked for pairs, because `json.loads` and `yaml.safe_load` keep the last of two
equal keys in silence, and the latter reads `quality: 075` as 61.
"""

import json
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shardkit.errors import ShardkitError, UsageError
from shardkit.option import PathOption, PlacesOption, SwitchOption
from shardkit.packing.options import OPTIONS, check_values
from shardkit.sources.annotations.places import is_on_disk

Pairs = Iterable[tuple[Any, Any]]
_NEGATIVES = {
    f"no_{name}"
    for name, each in OPTIONS.items()
    if isinstance(each, SwitchOption) and each.has_negative
}


def read_config(location: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's options, checked. Its paths are relative to the file."""
    path = Path(os.path.expanduser(location))
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise UsageError(f"The config {path} must be named .toml, .yaml, .yml or .json.")
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data)).replace("\N{NO-BREAK SPACE}", " ")
        values = check_values(_by_option(parse(text)))
    except OSError as error:
        raise UsageError(f"Cannot read the config {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"The config {path} is not Unicode text. Save it as UTF-8.") from None
    except (ShardkitError, ValueError, RecursionError) as error:
        raise UsageError(f"In the config {path}: {error}") from None

    def located(name: str, value: str) -> str:
        beside = str(path.parent / value.replace("\\", "/"))
        # These may also name a column, or a folder inside the source.
        return beside if name not in ("masks", "paired", "boxes") or is_on_disk(beside) else value

    for name, value in values.items():
        if isinstance(OPTIONS[name], PathOption) and isinstance(value, str):
            values[name] = located(name, value)
        elif isinstance(OPTIONS[name], PlacesOption):
            values[name] = {key: located(name, each) for key, each in value.items()}
    return values


def _by_option(pairs: Pairs) -> dict[str, Any]:
    """Take `shard-size`, `Shard_Size` and `--shard-size` alike, but only one of them."""
    values = {}
    for key, value in pairs:
        name = re.sub(r"[-\s]", "_", str(key).strip().lstrip("-").lower())
        if name in _NEGATIVES and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        if name in values:
            raise ValueError(f"{key!r} is given twice. Keep one.")
        values[name] = value
    return values


def _json(text: str) -> Pairs:
    pairs = json.loads(text, object_pairs_hook=tuple)
    if not isinstance(pairs, tuple):
        raise ValueError('expected an object such as {"size": 256}')
    return pairs


def _toml(text: str) -> Pairs:
    return tomllib.loads(text).items()


def _yaml(text: str) -> Pairs:
    import yaml

    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise ValueError("expected lines such as `size: 256`")
        pairs = []
        for key, value in root.value:
            if key.value in ("range", "paired") and isinstance(value, yaml.SequenceNode):
                pairs.append((key.value, [each.value for each in value.value]))
                continue
            if key.value == "paired" and isinstance(value, yaml.MappingNode):
                pairs.append((key.value, [(name.value, at.value) for name, at in value.value]))
                continue
            if not isinstance(key, yaml.ScalarNode) or not isinstance(value, yaml.ScalarNode):
                raise ValueError(f"line {key.start_mark.line + 1} must hold one name and one value")
            special = value.tag.endswith((":bool", ":null"))
            pairs.append((key.value, loader.construct_object(value) if special else value.value))
        return pairs
    except yaml.MarkedYAMLError as error:  # its text quotes the lines, which may hold a secret
        where = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        raise ValueError(f"{where} is not YAML. Check its indent, quotes and colons.") from None
    except (yaml.YAMLError, KeyError) as error:
        raise ValueError(" ".join(str(error).split())) from None


_PARSERS = {".toml": _toml, ".yaml": _yaml, ".yml": _yaml, ".json": _json}
