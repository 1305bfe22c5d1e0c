"""The caller's `sampler` or `batch_sampler`."""

import contextlib
import copy
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.reading.decode.transform.generators import keeping_generators
from shardkit.reading.distributed.groups import distributed

_TRIED_ITEMS = 64


def callers_sampler(
    sampler: Any, batch_sampler: Any, batch_size: Any, shuffle: Any, drop_last: Any
) -> "CallersSampler | None":
    """From a reader's arguments, which exclude each other as a DataLoader's do."""
    if sampler is None and batch_sampler is None:
        return None
    own = CallersSampler(
        sampler if batch_sampler is None else batch_sampler, batch_sampler is not None
    )
    given = {"shuffle": shuffle}
    if own.is_batched:
        given |= {"sampler": sampler is not None, "drop_last": drop_last}
        given["batch_size"] = batch_size not in (None, 1)
    if name := next((name for name, value in given.items() if value), None):
        raise UsageError(f"A `{own.name}` decides that itself, so leave out `{name}`.")
    return own


class _OwnEpoch(int):
    """One that the reader set, so that it shows when the caller sets the same number."""

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


class CallersSampler:
    """An *item* is what it yields: a sample's number, or a batch of them."""

    def __init__(self, source: Iterable[Any], is_batched: bool) -> None:
        self.source, self.is_batched = source, is_batched
        self.name = "batch_sampler" if is_batched else "sampler"
        if isinstance(source, str) or not any(
            hasattr(source, method) for method in ("__iter__", "__getitem__")
        ):
            raise UsageError(f"`{self.name}` must be iterable, and {source!r} is not.")
        self._timed, self._stateful = self._owner_of("set_epoch"), self._owner_of("load_state_dict")
        self._seen, self._was_set = self._fingerprint(), False
        self._epoch = self._shown_epoch() or 0
        self._was_restored = False

    @property
    def first_epoch(self) -> int:
        return self._epoch

    @property
    def is_spent_by_use(self) -> bool:
        return isinstance(self.source, Iterator)

    @property
    def likely_batch_size(self) -> int:
        size = getattr(self.source, "batch_size", None)
        return max(int(size), 1) if isinstance(size, Integral) else 1

    def steps(self, batch_size: int, drop_last: bool) -> int | None:
        """None if it has no length."""
        try:
            items = len(self.source)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return None
        return items // batch_size if drop_last else -(-items // batch_size)

    @property
    def shows_rank(self) -> bool:
        return isinstance(getattr(self._owner_of("rank"), "rank", None), Integral)

    @property
    def shared_terms(self) -> dict[str, int]:
        """What must be the same on all ranks, if it takes its share of one shuffled order."""
        owner, dist, epoch = self._timed, distributed(), self._shown_epoch()
        shares = getattr(owner, "num_replicas", 1) if getattr(owner, "shuffle", False) else 1
        if shares == 1 or epoch is None or not (dist and self.shows_rank):
            return {}
        terms = {"the sampler's epoch": epoch}
        # Another kind may use its seed within its share, and a part of the ranks may be a run.
        known = sys.modules["torch.utils.data"].DistributedSampler.__iter__
        if getattr(type(owner), "__iter__", None) is known and shares == dist.get_world_size():
            terms["the sampler's `seed`"] = int(owner.seed)
        return terms

    def rank(self, otherwise: int) -> int:
        """Ranks that are given the same numbers, as under tensor parallelism, crop alike."""
        return int(self._owner_of("rank").rank) if self.shows_rank else otherwise

    def numbers(self, items: Iterable[Any], count: int) -> np.ndarray:
        """Checked, for a dataset of `count` samples."""
        try:
            found = list(map(operator.index, items))
        except TypeError as error:
            wanted = "lists of sample numbers" if self.is_batched else "sample numbers"
            raise UsageError(f"`{self.name}` must give {wanted}: {error}.") from error
        if found and not 0 <= min(found) <= max(found) < count:
            wrong = next(number for number in found if not 0 <= number < count)
            raise UsageError(
                f"`{self.name}` gave the number {wrong}, and the dataset's samples run from 0 to "
                f"{count - 1}."
            )
        return np.array(found, np.int64)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy's epoch is a plain number, which is not the caller's doing."""
        vars(self).update(state)
        self._seen = self._fingerprint()

    def state(self) -> Any:
        return None if self._stateful is None else copy.deepcopy(self._stateful.state_dict())

    def restore(self, state: Any) -> None:
        if self._stateful is not None and state is not None:
            with self.changing_itself():
                self._stateful.load_state_dict(copy.deepcopy(state))
            self._was_restored = True

    def begin(self) -> tuple[Any, Iterator[Any]]:
        """Its state, and the pass that it would begin there if it had not been restored."""
        state = self.state()
        with self.changing_itself():
            if self._was_restored and not self.is_spent_by_use:
                self._finish_restored_pass(state)
            self._was_restored = False
            return state, iter(self.source)

    def set_epoch(self, epoch: int) -> None:
        if self._timed is not None:
            # Not into a state of its own, which torch.load would then refuse.
            self._timed.set_epoch(_OwnEpoch(epoch) if self._stateful is None else epoch)
        self._epoch, self._seen, self._was_set = epoch, self._fingerprint(), False

    def follow(self, epoch: int) -> None:
        """Go along with the reader, unless the caller numbers the epochs where we cannot see."""
        if self._shown_epoch() is not None or not (self._was_set or epoch == self._epoch):
            self.set_epoch(epoch)
        self._epoch, self._was_set = epoch, False

    @property
    def epoch_from_caller(self) -> int | None:
        """What the sampler's own `set_epoch` was given since `take_note`, if that shows."""
        return self._shown_epoch() if self._is_touched else None

    def take_note(self) -> None:
        """Of whatever the caller has done to it."""
        self._was_set, self._seen = self._was_set or self._is_touched, self._fingerprint()

    def spare_copy(self) -> "CallersSampler | None":
        """One that can be used up in its place. None if that might be felt elsewhere."""
        dist = distributed()
        may_wait_for_ranks = dist and dist.get_world_size() > 1 and not self._is_plain
        if self.is_spent_by_use or may_wait_for_ranks:
            return None
        try:
            spare = copy.deepcopy(self)
        except Exception:  # it is the caller's object, and may hold a lock or an open file
            return None
        spare._was_set |= self._is_touched
        return spare

    @contextlib.contextmanager
    def changing_itself(self) -> Iterator[None]:
        """What happens to it meanwhile is not the caller's doing."""
        was_touched = self._is_touched
        yield
        if not was_touched:
            self._seen = self._fingerprint()

    def repeats_itself(self, epoch: int, state: Any) -> bool:
        """Whether it begins alike twice, from that epoch and state. It is left there."""

        def rewind() -> None:
            self.follow(epoch)
            self.restore(state)

        tries = []
        with keeping_generators(self.source):  # the caller may have restored them
            for _ in range(2):
                rewind()
                with self.changing_itself():
                    tries.append(self._first_items(self.begin()[1]))
        rewind()
        return tries[0] == tries[1]

    @property
    def _is_touched(self) -> bool:
        return bool(self._seen != self._fingerprint())

    @property
    def _is_plain(self) -> bool:
        """Whether it is made of torch's own samplers, and of lists or arrays."""
        homes = (type(each).__module__.partition(".")[0] for each in self._layers())
        return all(home in ("builtins", "numpy", "torch") for home in homes)

    def _layers(self) -> tuple[Any, Any]:
        """A BatchSampler leaves some things to the sampler within."""
        return self.source, getattr(self.source, "sampler", None)

    def _finish_restored_pass(self, state: Any) -> None:
        """Once loaded, some samplers give the rest of their last pass, as torchdata's do, where
        they would have begun a new one."""
        if (length := self.steps(1, False)) and self._loading_changes_a_pass():
            self.restore(state)
            with keeping_generators():
                if sum(1 for _ in itertools.islice(self.source, length)) < length:
                    return
        self.restore(state)

    def _loading_changes_a_pass(self) -> bool:
        with keeping_generators():
            next(iter(self.source), None)
        within = self.state()
        with keeping_generators():
            unloaded = self._first_items(self.source)
        self.restore(within)
        with keeping_generators():
            return self._first_items(self.source) != unloaded

    def _first_items(self, items: Iterable[Any]) -> list[list[int]]:
        first = itertools.islice(items, _TRIED_ITEMS)
        batches = first if self.is_batched else [first]
        return [self.numbers(batch, sys.maxsize).tolist() for batch in batches]

    def _owner_of(self, attribute: str) -> Any:
        return next((each for each in self._layers() if hasattr(each, attribute)), None)

    def _shown_epoch(self) -> int | None:
        epoch = getattr(self._timed, "epoch", None)
        return int(epoch) if isinstance(epoch, Integral) and int(epoch) >= 0 else None

    def _fingerprint(self) -> Any:
        """It changes when `set_epoch` is called."""
        if (epoch := self._shown_epoch()) is not None:
            return epoch, type(self._timed.epoch)
        values = getattr(self._timed, "__dict__", {}).values()
        return [value if isinstance(value, int | str) else id(value) for value in values]
