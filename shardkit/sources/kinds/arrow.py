"""Arrow's own files, as `save_to_disk` writes them. Their columns are read as parquet's are."""

import contextlib
import json
import os
from dataclasses import replace

from shardkit.errors import ShardkitError
from shardkit.sources import names
from shardkit.sources.base import Detected, SourceOptions
from shardkit.sources.kinds import Found, parquet
from shardkit.sources.volumes import Member
from shardkit.sources.volumes.folder import path_of

_OF_SPLITS = "dataset_dict.json"  # each folder beside it is a split


def open_files(found: Found, options: SourceOptions) -> Detected:
    files = list(found.files)
    for state in found.tree.members.named(lambda name: names.base_name(name) == "state.json"):
        folder = state.name.removesuffix("state.json")
        if listed := {folder + name for name in _data_files(state)}:
            if missing := listed - {file.name for file in files}:
                raise ShardkitError(
                    f"{path_of(state)} lists {min(missing)}, which is missing. Copy it again."
                )
            # `map` and `filter` leave copies of the rows beside them.
            files = [f for f in files if f.name in listed or not f.name.startswith(folder)]
    dicts = sorted(name for name in found.tree.members.names() if name.endswith(_OF_SPLITS))
    if len(dicts) > 1:
        raise ShardkitError(
            f"{found.location} holds several datasets: {', '.join(dicts)}. Pack the folder of one."
        )
    splits = [os.path.basename(os.path.dirname(path_of(file))) for file in files] if dicts else []
    return parquet.open_files(replace(found, files=files, splits=splits), options, "arrow")


def _data_files(state: Member) -> list[str]:
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        return [str(each["filename"]) for each in json.loads(state.read())["_data_files"]]
    return []
