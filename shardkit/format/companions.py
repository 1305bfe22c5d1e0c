"""The small files by which other libraries find their way around a dataset's shards."""

import json
import re
from collections.abc import Mapping

from shardkit.format.manifest import Manifest

TIMM_NAME = "_info.json"
HUGGING_FACE_NAME = ".huggingface.yaml"
OPEN_CLIP_NAME = "sizes.json"
WIDS_NAME = "wids.json"

# Datasets by the folder they lie in, seen from the file. "" is the file's own folder.
Splits = Mapping[str, Manifest]


def dali_name(shard_name: str) -> str:
    """Not X.tar.idx, which Hugging Face would open as a tar."""
    return f"{shard_name.removesuffix('.tar')}.idx"


def timm_info(splits: Splits) -> bytes:
    listed = {}
    for folder, manifest in splits.items():
        own = folder or str(manifest.origin.get("split") or "train")
        # timm's scripts ask for "train" and "validation" unless they are told otherwise.
        for name in [own, *["validation"] * (own == "val" and "validation" not in splits)]:
            listed[name] = {
                "name": name,
                "num_samples": manifest.samples,
                "filenames": _paths(folder, manifest),
                "shard_lengths": [shard.samples for shard in manifest.shards],
            }
    return _json({"splits": listed})


def folders_in(info: bytes) -> list[str]:
    """The folders that `timm_info` was given. Empty for a file that another program wrote."""
    try:
        firsts = [each["filenames"][0] for each in json.loads(info)["splits"].values()]
        folders = [first.removesuffix("/shard-000000.tar") for first in firsts]
    except (ValueError, LookupError, TypeError, AttributeError):
        return []
    return [] if {*folders} & {*firsts} else list(dict.fromkeys(folders))


def hugging_face_config(splits: Splits) -> bytes:
    """Without it, `datasets` goes by the commonest extension: JSON, where there are few shards."""
    files = []
    for folder, manifest in splits.items():
        name = re.sub(r"\W", "_", folder) or "train"
        name = "validation" if name == "val" and "validation" not in splits else name
        escaped = [re.sub(r"([*?[])", r"[\1]", path) for path in _paths(folder, manifest)]
        files.append({"split": name, "path": escaped})
    return _json({"configs": [{"config_name": "default", "data_files": files}]})  # JSON is YAML


def open_clip_sizes(manifest: Manifest) -> bytes:
    return _json({shard.name: shard.samples for shard in manifest.shards})


def wids_index(manifest: Manifest) -> bytes:
    shards = [
        {"url": shard.name, "nsamples": shard.samples, "filesize": shard.size}
        for shard in manifest.shards
    ]
    return _json({"wids_version": 1, "name": manifest.index.sha256[:16], "shardlist": shards})


def for_a_packed_folder(splits: Splits) -> dict[str, bytes]:
    """What `pack` writes, for the libraries that open a folder rather than a list of shards."""
    return {TIMM_NAME: timm_info(splits), HUGGING_FACE_NAME: hugging_face_config(splits)}


def _paths(folder: str, manifest: Manifest) -> list[str]:
    return [f"{folder}/{shard.name}".removeprefix("/") for shard in manifest.shards]


def _json(value: object) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"
