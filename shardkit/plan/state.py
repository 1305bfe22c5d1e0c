"""A position as small JSON, and back.

All states have the same keys, as torch.distributed.checkpoint loads those of a fresh reader's state
and fails on one that a checkpoint lacks. So what only some states have follows the dataset's
identity, as tags of the form name=value.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from shardkit.errors import DataError, UsageError, warn
from shardkit.plan.buckets import Membership, least_buffer, make_schedule
from shardkit.plan.extents import Extents
from shardkit.plan.partition import Setup
from shardkit.plan.position import Past, Position
from shardkit.plan.schedule import RULES, SAMPLER, Order
from shardkit.plan.selection import Selection

STATE_VERSION = 2
ANY_DATASET = "any"  # between the epochs of a reader whose dataset changes
MAX_WORLD_SIZE = 1 << 16
_ARGUMENTS = "shuffle", "seed", "drop_last"
_COLUMNS = [*(field.name for field in dataclasses.fields(Setup)), "steps"]


def save_state(
    position: Position,
    dataset: str,
    order: Order,
    selection: Selection | None = None,
    membership: Membership | None = None,
) -> dict[str, Any]:
    tags = _digests(order, selection, membership if position.history else None)
    past = position.past
    if past != Past(range(position.epoch)):
        tags["past"] = f"{past.spent.start},{past.spent.stop},{past.repeats},{past.aside}"
    if order.rules != RULES:
        tags["rules"] = str(order.rules)
    return {
        "version": STATE_VERSION,
        "dataset": " ".join([dataset, *(f"{name}={value}" for name, value in tags.items())]),
        **{name: getattr(order, name) for name in _ARGUMENTS},
        "epoch": position.epoch,
        # Lists, not dicts: torch.distributed.checkpoint would flatten those into keys that a
        # fresh reader's state does not have.
        "history": [[*dataclasses.astuple(setup), steps] for setup, steps in position.history],
    }


def order_of(state: Any, order: Order, adopts_seed: bool) -> Order:
    """The order that a reader has once it has loaded the state."""
    _, tags = _identity(state)
    seed = state.get("seed") if adopts_seed else order.seed
    rules = tags.get("rules", str(RULES) if state["version"] > 1 else "1")
    if type(seed) is not int or rules not in ("1", "2"):
        raise _damaged("'seed' or 'dataset' is missing or has an impossible value")
    return dataclasses.replace(order, seed=seed, rules=int(rules))


def load_state(
    state: Any,
    dataset: str,
    order: Order,
    extents: Extents,
    selection: Selection | None = None,
    membership: Membership | None = None,
) -> Position:
    stored, tags = _identity(state)
    any_dataset = stored == ANY_DATASET and not state.get("history")
    state = {**state, "dataset": dataset if any_dataset else stored}
    for name, value in {"dataset": dataset, **{n: getattr(order, n) for n in _ARGUMENTS}}.items():
        if name not in state:
            raise _damaged(f"{name!r} is missing")
        if state[name] != value:
            raise UsageError(
                f"The reader state was saved with {name}={state[name]!r}, and this reader has "
                f"{name}={value!r}. Use the same {name}, or start an epoch with set_epoch()."
            )
    if not isinstance(state.get("history"), list | tuple):
        raise _damaged("'history' is not a list")
    if not any_dataset:
        _check_digests(tags, _digests(order, selection, membership if state["history"] else None))
    epoch, history = _number(state, "epoch", 0), list[tuple[Setup, int]]()
    start = Position(epoch, (), _past(tags["past"]) if "past" in tags else Past(range(epoch)))
    order = dataclasses.replace(order, seed=start.order_seed(order.seed))
    least = least_buffer(extents, membership)
    for entry in state["history"]:
        row = dict(zip(_COLUMNS, entry, strict=False)) if isinstance(entry, list | tuple) else None
        *sizes, steps = (_number(row, name, 1) for name in _COLUMNS)
        setup = Setup(*sizes)
        if setup.world_size > MAX_WORLD_SIZE or setup.buffer_bytes < least:
            raise _damaged(f"no reader of this dataset has {setup}")
        schedule = make_schedule(extents, order, setup, 0, selection, membership)
        if order.shuffle != SAMPLER and steps >= schedule.steps_after(epoch, tuple(history)):
            raise _damaged("it counts more steps than the epoch has")
        history.append((setup, steps))
    return dataclasses.replace(start, history=tuple(history))


def carry_over_append(state: Any, dataset: str, earlier_samples: Mapping[str, int]) -> Any:
    """A state from before an append holds only between epochs. Any other is returned as it is."""
    old, tags = _identity(state)
    if old not in earlier_samples:
        return state
    epoch = _number(state, "epoch", 0)
    fact = (
        f"The reader state was saved when the dataset had {earlier_samples[old]:,} samples, and "
        "more have been appended since"
    )
    if state.get("history") or tags.keys() & {"selection", "order", "weights"}:
        raise UsageError(
            f"{fact}, so its place in epoch {epoch} is lost. Instead of loading it, call "
            f"set_epoch({epoch}) to begin that epoch again, or set_epoch({epoch + 1})."
        )
    warn(f"{fact}. Epoch {epoch} includes them.")
    return {**state, "dataset": state["dataset"].replace(old, dataset, 1)}


def _identity(state: Any) -> tuple[str, dict[str, str]]:
    """The dataset's, and the tags that follow it."""
    if (version := _number(state, "version", 1)) > STATE_VERSION:
        raise DataError(
            f"The reader state has version {version}, and this shardkit reads up to version "
            f"{STATE_VERSION}. Upgrade shardkit."
        )
    if not isinstance(state.get("dataset"), str):
        raise _damaged("'dataset' is missing")
    stored, *tags = state["dataset"].split(" ")
    return stored, dict(each.partition("=")[::2] for each in tags)


def _past(tag: str) -> Past:
    if not re.fullmatch(r"([0-9]{1,20},){3}[0-9]{1,20}", tag):
        raise _damaged("'dataset' has an impossible value")
    first, stop, repeats, aside = map(int, tag.split(","))
    return Past(range(first, stop), repeats, aside)


def _digests(
    order: Order, selection: Selection | None, membership: Membership | None
) -> dict[str, str]:
    """Buckets matter only within an epoch, so they may change between two."""
    digests = dict(selection.digests) if selection else {}
    follows_numbers = order.shuffle in (False, SAMPLER) and order.rules >= 2
    if follows_numbers and selection and selection.order_digest:
        digests["order"] = selection.order_digest
    return digests | {"buckets": membership.digest} if membership else digests


def _check_digests(theirs: Mapping[str, str], own: Mapping[str, str]) -> None:
    for name, other, what in [
        ("selection", "another selection", "Dataset"),
        ("order", "samples in another order", "Dataset"),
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
