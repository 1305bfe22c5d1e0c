"""A position as small JSON, and back."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from shardkit.errors import DataError, ShardkitWarning, UsageError
from shardkit.plan.buckets import Membership, least_buffer, make_schedule
from shardkit.plan.extents import Extents
from shardkit.plan.partition import Setup
from shardkit.plan.schedule import Order, Position
from shardkit.plan.selection import Selection

STATE_VERSION = 1
MAX_WORLD_SIZE = 1 << 16
_COLUMNS = [*(field.name for field in dataclasses.fields(Setup)), "steps"]


def save_state(
    position: Position,
    dataset: str,
    order: Order,
    selection: Selection | None = None,
    membership: Membership | None = None,
) -> dict[str, Any]:
    digests = _digests(selection, membership if position.history else None)
    return {
        "version": STATE_VERSION,
        # In one string, as a loader that does not know a key would pass over it.
        "dataset": " ".join([dataset, *(f"{name}={value}" for name, value in digests.items())]),
        **dataclasses.asdict(order),
        "epoch": position.epoch,
        # Lists, not dicts: torch.distributed.checkpoint would flatten those into keys that a
        # fresh reader's state does not have.
        "history": [[*dataclasses.astuple(setup), steps] for setup, steps in position.history],
    }


def load_state(
    state: Any,
    dataset: str,
    order: Order,
    extents: Extents,
    selection: Selection | None = None,
    membership: Membership | None = None,
) -> Position:
    if (version := _number(state, "version", 1)) > STATE_VERSION:
        raise DataError(
            f"The reader state has version {version}, and this shardkit reads up to version "
            f"{STATE_VERSION}. Upgrade shardkit."
        )
    if not isinstance(state.get("dataset"), str):
        raise _damaged("'dataset' is missing")
    stored, *digests = state["dataset"].split(" ")
    state = {**state, "dataset": stored}
    for name, value in {"dataset": dataset, **dataclasses.asdict(order)}.items():
        if name not in state:
            raise _damaged(f"{name!r} is missing")
        if state[name] != value:
            raise UsageError(
                f"The reader state was saved with {name}={state[name]!r}, and this reader has "
                f"{name}={value!r}. Use the same {name}, or start an epoch with set_epoch()."
            )
    if not isinstance(state.get("history"), list | tuple):
        raise _damaged("'history' is not a list")
    _check_digests(digests, _digests(selection, membership if state["history"] else None))
    epoch, history = _number(state, "epoch", 0), list[tuple[Setup, int]]()
    least = least_buffer(extents, membership)
    for entry in state["history"]:
        row = dict(zip(_COLUMNS, entry, strict=False)) if isinstance(entry, list | tuple) else None
        *sizes, steps = (_number(row, name, 1) for name in _COLUMNS)
        setup = Setup(*sizes)
        if setup.world_size > MAX_WORLD_SIZE or setup.buffer_bytes < least:
            raise _damaged(f"no reader of this dataset has {setup}")
        schedule = make_schedule(extents, order, setup, 0, selection, membership)
        if steps >= schedule.steps_after(epoch, tuple(history)):
            raise _damaged("it counts more steps than the epoch has")
        history.append((setup, steps))
    return Position(epoch, tuple(history))


def carry_over_append(state: Any, dataset: str, earlier_samples: Mapping[str, int]) -> Any:
    """A state from before an append holds only between epochs. Any other is returned as it is."""
    name = state.get("dataset") if isinstance(state, Mapping) else None
    if not isinstance(name, str) or (old := name.partition(" ")[0]) not in earlier_samples:
        return state
    epoch = _number(state, "epoch", 0)
    fact = (
        f"The reader state was saved when the dataset had {earlier_samples[old]:,} samples, and "
        "more have been appended since"
    )
    if state.get("history") or name != old:
        raise UsageError(
            f"{fact}, so its place in epoch {epoch} is lost. Instead of loading it, call "
            f"set_epoch({epoch}) to begin that epoch again, or set_epoch({epoch + 1})."
        )
    warnings.warn(f"{fact}. Epoch {epoch} includes them.", ShardkitWarning, stacklevel=3)
    return {**state, "dataset": dataset}


def _digests(selection: Selection | None, membership: Membership | None) -> dict[str, str]:
    """Buckets matter only within an epoch, so they may change between two."""
    digests = selection.digests if selection else {}
    return digests | {"buckets": membership.digest} if membership else digests


def _check_digests(saved: list[str], own: Mapping[str, str]) -> None:
    theirs = dict(entry.partition("=")[::2] for entry in saved)
    for name, other, what in [
        ("selection", "another selection", "Dataset"),
        ("weights", "other weights", "Dataset"),
        ("buckets", "other buckets", "crop"),
    ]:
        if theirs.get(name) != own.get(name):
            raise UsageError(
                f"The reader state was saved with {other} ({theirs.get(name, 'none')!r}) than "
                f"this reader's {what} has ({own.get(name, 'none')!r}). Make the {what} in the "
                "same way, or start an epoch with set_epoch()."
            )


def _number(mapping: Any, name: str, least: int) -> int:
    value = mapping.get(name) if isinstance(mapping, Mapping) else None
    if type(value) is not int or not least <= value < 2**62:
        raise _damaged(f"{name!r} is missing or has an impossible value")
    return value


def _damaged(cause: str) -> DataError:
    return DataError(f"The reader state is damaged: {cause}. Pass what state_dict() returned.")
