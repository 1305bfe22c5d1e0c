"""Finds ranks that disagree, through the process group's store. No rank waits for another.

Ranks run one program, so loops belong together if they have the same *place*, which is the stack
of calls that leads to them, and the same count there: this reader's third loop, say, of the second
reader to come. What only one rank reads has a place of its own, and is compared with nothing,
though a `Roll` notices if it is only a share.
"""

import atexit
import contextlib
import inspect
import itertools
import os
import sys
import traceback
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from shardkit.errors import UsageError
from shardkit.plan.passes import Pass
from shardkit.plan.position import Position
from shardkit.plan.schedule import Schedule
from shardkit.reading import threads
from shardkit.reading.distributed.claims import Board, Claim, Roll, Terms, digest
from shardkit.reading.distributed.groups import distributed, stores_by_group
from shardkit.reading.distributed.ranks import Ranks
from shardkit.reading.planner import Planner

# Ranks that train in step all stop at this step, by when each has heard, so that none is left in a
# collective. A short epoch could be over before the store has answered, so it waits for the store.
_VERDICT_STEP = 16
_SHORT_EPOCH = 2 * _VERDICT_STEP
_PATIENCE_SECONDS = 1.0
_MOST_READERS = 32  # that a claim lists


class Watch:
    """Follows one iterator."""

    def __init__(self, this: Pass, planners: Callable[[], Iterable[Planner]]) -> None:
        self._pass, self._planners = this, planners
        self._asked = 0
        self._loops: _Loops | None = None
        self._name = ""  # of its reader, on the roll

    def before_batch(
        self, planner: Planner, schedule: Schedule, position: Position, sampled: Terms | None = None
    ) -> None:
        """`sampled` is what ranks share of a sampler. All else about it is its rank's affair."""
        this, self._asked = self._pass, self._asked + 1
        if self._loops:
            self._loops.step()
            if position.history:
                return
        elif self._asked != (1 if this.endless or schedule.steps_left(this.start) == 1 else 2):
            return  # a first batch is only a look
        if sampled is None:
            planner.ranks.check_model_is_whole()  # a mesh may be younger than the iterator
        if not (circles := planner.ranks.circles()) or not (session := _Session.current()):
            return
        loops = self._loops = self._loops or session.loops_of(planner.ranks, _place())
        last, loops.last = loops.last, this
        start = position if this.endless else this.start
        if this.endless and last and last is not this and last.position == start:
            loops.step()
            if start.history:  # steps() goes on with the same epoch
                return
        broke_off = bool(last and not last.endless and not last.is_over)
        settings, progress = _settings(planner), _progress(schedule, start, broke_off)
        draws, self._name = _draws(schedule, start), digest(settings)
        partners = (r for each, peers in circles.items() if not peers for r in each)
        partner = next((each for each in partners if each != session.rank), None)
        if sampled is not None:
            settings = _dataset_terms(planner)
            progress, draws = sampled, {}
        claims = {
            digest(members): (settings, progress | draws if are_peers else progress)
            for members, are_peers in circles.items()
        }
        others = [each for each in self._planners() if each.ranks is not planner.ranks]
        held = [*_digests_of_shared([*others[-_MOST_READERS:], planner])]
        loops.begin(claims, held, schedule.steps_per_epoch < _SHORT_EPOCH)
        session.call_roll(self._name, None if schedule.order.shuffle else partner)

    def at_end(self) -> None:
        if self._loops:
            session, name = self._loops.session, self._name
            session.submit(lambda board: session.roll.end(board, name))
            self._loops.step(is_last=True)


def _digests_of_shared(planners: list[Planner]) -> Iterator[str]:
    for each in planners:
        with contextlib.suppress(UsageError):  # made for another process group
            if each.ranks.circles():
                yield digest(_settings(each))


def _dataset_terms(planner: Planner) -> Terms:
    selection = planner.source.selection
    return {
        "the dataset": planner.source.identity[:12],
        "the dataset's selection": selection.digests.get("selection"),
        "the dataset's order": selection.order_digest,
        "the dataset's weights": selection.digests.get("weights"),
    }


def _settings(planner: Planner) -> Terms:
    """Without what changes nothing, such as the seed of a reader that does not shuffle."""
    order, buckets = planner.options.order(planner.ranks), planner.membership
    is_weighted = planner.source.selection.is_weighted
    return {
        **_dataset_terms(planner),
        "`world_size`": planner.ranks.find()[1],
        "`batch_size`": planner.batch_size,
        "`shuffle`": order.shuffle,
        "`drop_last`": order.drop_last,
        "`seed`": order.seed if order.shuffle or is_weighted else None,
        "`buffer_bytes`": planner.fetch.buffer_bytes if order.shuffle or buckets else None,
        "the buckets of `crop`": buckets.digest if buckets else None,
    }


def _progress(schedule: Schedule, start: Position, broke_off: bool) -> Terms:
    progress: Terms = {"the step": start.step}
    if not schedule.order.shuffle:  # every epoch is the same
        return progress
    return {
        "the epoch": start.epoch,
        **progress,
        "the epoch's order": digest((schedule.order, start.history)),
        "whether the last loop broke off": broke_off,
    }


def _draws(schedule: Schedule, start: Position) -> Terms:
    """What peers share too, as they need the very same batches."""
    seed = start.draw_seed(schedule.order.seed) if schedule.order.shuffle else None
    return {"`rank`, which peers share": schedule.rank, "the random crops, which peers share": seed}


def _place() -> str:
    """Without the iterators that wrap the reader's, as often only one rank has a progress bar."""

    def wraps(frame: FrameType) -> bool:
        code = frame.f_code
        is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
        return is_generator or code.co_name in ("__iter__", "__next__")

    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    iterators = itertools.dropwhile(lambda frame: not wraps(frame), stack)  # from the reader's on
    callers = itertools.dropwhile(wraps, iterators)
    return digest([(each.f_code.co_name, each.f_lineno) for each in callers])


class _Loops:
    """Those of one reader at one place."""

    def __init__(self, session: "_Session", place: str, reader: int) -> None:
        self.last: Pass | None = None
        self.session, self._place, self._reader = session, place, reader
        self._count, self._steps, self._is_short = itertools.count(), 0, False
        self._error: str | None = None
        self._has_heard = False

    def begin(self, terms: dict[str, tuple[Terms, Terms]], held: list[str], is_short: bool) -> None:
        self._raise_if_told()
        loop, rank = next(self._count), self.session.rank
        self._steps, self._is_short, self._has_heard = 0, is_short, False
        self._exchange(
            {circle: Claim(self._reader, loop, rank, *each, held) for circle, each in terms.items()}
        )
        if is_short:
            self.session.wait()

    def step(self, is_last: bool = False) -> None:
        steps = self._steps = self._steps + 1
        verdict = 1 if self._is_short else _VERDICT_STEP
        is_hurried = steps == verdict == 1 or (is_last and steps < verdict)
        if is_hurried or steps.bit_count() == 1:
            self._exchange({})
        if is_hurried or (is_last and not self._has_heard):
            self.session.wait()
        if is_last or steps >= verdict:
            self._raise_if_told()

    def _exchange(self, claims: dict[str, Claim]) -> None:
        def exchange(board: Board) -> None:
            for circle, claim in claims.items():
                board.post(self._place, circle, claim)
            self._error = self._error or board.dispute(self._place, self._reader)
            self._has_heard = True

        self.session.submit(exchange)

    def _raise_if_told(self) -> None:
        if self._error:
            raise UsageError(self._error)


class _Session:
    """This process's dealings with one process group.

    It holds neither the group nor its store, whose server must go when the group is destroyed.
    """

    _current: "_Session | None" = None
    _MOST_WAITING = 64

    def __init__(self, dist: Any, is_usable: bool = True) -> None:
        self.rank, self._size, self._is_usable = dist.get_rank(), dist.get_world_size(), is_usable
        self._group, self._name = weakref.ref(dist.group.WORLD), uuid.uuid4().hex
        self._readers: Counter[str] = Counter()
        self._loops = weakref.WeakKeyDictionary[Ranks, dict[str, _Loops]]()
        self._pool = threads.ThreadPool("agreement", 1)
        self._waiting: list[threads.Call[None]] = []
        self._is_slow = False
        self.roll = Roll(self.rank)

    @classmethod
    def current(cls) -> "_Session | None":
        dist, session = distributed(), cls._current
        if not session or session._group() is not dist.group.WORLD:
            cls.close()
            in_worker = sys.modules["torch.utils.data"].get_worker_info()  # forked before import
            session = cls._current = cls(dist, is_usable=not in_worker)
        return session if session._is_usable else None

    @classmethod
    def close(cls) -> None:
        """A thread that is inside torch when Python ends aborts the process."""
        if cls._current:
            cls._current._pool.close()

    @classmethod
    def forget(cls) -> None:
        """After a fork, the connection to the store is the parent's."""
        dist = distributed()
        cls._current = cls(dist, is_usable=False) if dist else None

    def loops_of(self, reader: Ranks, place: str) -> _Loops:
        places = self._loops.setdefault(reader, {})
        if place not in places:
            places[place] = _Loops(self, place, self._readers[place])
            self._readers[place] += 1
        return places[place]

    def call_roll(self, reader: str, partner: int | None) -> None:
        self.submit(lambda board: self.roll.begin(board, reader, partner))
        if reader in self.roll.found:
            self.roll.found.remove(reader)
            raise UsageError(
                f"Rank {self.rank} has read this reader without the other ranks, so it saw only "
                "its own share of the samples. To validate on one rank, pass world_size=1."
            )

    def submit(self, work: Callable[[Board], None]) -> None:
        self._waiting = [call for call in self._waiting if not call.wait(0)]
        self._is_slow &= bool(self._waiting)
        if len(self._waiting) < self._MOST_WAITING:
            self._waiting.append(self._pool.submit(lambda: self._run(work)))

    def wait(self) -> None:
        """For the store, and only once if it has stopped answering."""
        self._is_slow = self._is_slow or not threads.wait_for(self._waiting, _PATIENCE_SECONDS)

    def _run(self, work: Callable[[Board], None]) -> None:
        try:
            if self._is_usable and distributed():
                store = stores_by_group()[self._group()]
                work(Board(store, self.rank, self._size, self._name))
        except (RuntimeError, KeyError):  # the store has gone with its host, or MPI made none
            self._is_usable = False


atexit.register(_Session.close)
os.register_at_fork(after_in_child=_Session.forget)
