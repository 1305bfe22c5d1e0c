"""One pass over a sampler, as a schedule.

The sampler runs on the loop's thread, as in a DataLoader, and a fixed way ahead of it. So what it
draws never depends on timing, even if it uses a global generator or looks at the model.
"""

import itertools
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Any

import numpy as np

from shardkit.plan.order import Window
from shardkit.plan.position import History, Position
from shardkit.plan.schedule import Schedule
from shardkit.plan.state import MAX_WORLD_SIZE
from shardkit.reading.contents.composition import Composition
from shardkit.reading.sampling.samplers import CallersSampler

# A window is so many samples or batches, whichever comes first: enough to hide NumPy's cost for
# each call, and few enough for a sampler that follows the training.
_WINDOW_SAMPLES, _WINDOW_BATCHES = 1024, 8
_BATCHES_IN_DECODERS = 4
_SKIPPED_AT_ONCE = 1 << 16

Group = tuple[int, list[np.ndarray]]  # batches, and how many samples came before them


class Feed:
    """`position` is that of the first batch that it holds."""

    def __init__(
        self, sampler: CallersSampler, schedule: Schedule, count: int, at: Position
    ) -> None:
        self._sampler, self._count, self.position = sampler, count, at
        self.setup, self._drop_last = schedule.setup, schedule.order.drop_last
        self.steps = sampler.steps(self.setup.batch_size, self._drop_last)
        self.start_state, self._items = sampler.begin()
        self.drawn = self.checksum = 0  # of the items, and the count is one more once they end
        self.has_ended = self.is_broken = False
        self._loose: deque[np.ndarray] = deque()  # drawn, and not yet in `_batches`
        self._batches: deque[np.ndarray] = deque()
        self._before = self._last_window = 0
        self._listeners: list[SimpleQueue[Group | None]] = []

    @property
    def largest_batch(self) -> int:
        return max(map(len, self._batches), default=0)

    def holds(self, position: Position) -> bool:
        """It keeps a batch until the next is asked for, so a look at one takes nothing away."""
        return not self.is_broken and self._steps_to(position) in (0, 1)

    def steps_left(self, position: Position) -> int:
        """At least two until the sampler ends, whatever length it claims."""
        drawn = len(self._batches) - (self._steps_to(position) or 0)
        claimed = (self.steps or 0) - position.step
        return drawn if self.has_ended else max(drawn, claimed)

    def batch_at(self, position: Position) -> Group:
        """For a position that it holds. It has no batch after the last."""
        skipped = self._steps_to(position) or 0
        batches = list(itertools.islice(self._batches, skipped + 1))
        return self._before + sum(map(len, batches[:skipped])), batches[skipped:]

    def skip(self, delivered: int, drawn: int) -> None:
        """Draw again the items that a stopped run had delivered, and those it had ahead."""
        step = 1 if self._sampler.is_batched else _SKIPPED_AT_ONCE
        while self.drawn < delivered and not self.has_ended:
            self._draw(min(step, delivered - self.drawn))
            self._before += sum(map(len, self._loose))
            self._loose.clear()
        self._draw(drawn - self.drawn)

    def take_over(self, other: "Feed") -> None:
        """What was drawn from an iterator, and not delivered, would be lost."""
        if other._items is self._items and not other.is_broken:
            self._loose = deque([*itertools.islice(other._batches, 1, None), *other._loose])

    def move_to(self, position: Position) -> None:
        """Forget what lies before it, and draw ahead."""
        if self._steps_to(position):
            self._before += len(self._batches.popleft())
        self.position, self.is_broken = position, True  # unless the sampler comes through
        while len(self._batches) < self._last_window + _BATCHES_IN_DECODERS:
            if not (window := self._next_window()):
                break
            for listener in self._listeners:
                listener.put((self._before + sum(map(len, self._batches)), window))
            self._batches += window
            self._last_window = len(window)
        self.is_broken = False

    def listen(self) -> Iterator[Group]:
        """For another thread: the batches from here on, as they are drawn."""
        self._listeners.append(queue := SimpleQueue[Group | None]())
        queue.put((self._before, list(self._batches)))
        return iter(queue.get, None)

    def hang_up(self) -> None:
        while self._listeners:
            self._listeners.pop().put(None)

    def _steps_to(self, position: Position) -> int | None:
        own = self.position
        (over, steps), (own_over, own_steps) = position.under(self.setup), own.under(self.setup)
        alike = (position.epoch, position.past, over) == (own.epoch, own.past, own_over)
        return steps - own_steps if alike else None

    def _next_window(self) -> list[np.ndarray]:
        window: list[np.ndarray] = []
        while len(window) < _WINDOW_BATCHES and sum(map(len, window)) < _WINDOW_SAMPLES:
            if (batch := self._next_batch()) is None:
                break
            window.append(batch)
        return window

    def _next_batch(self) -> np.ndarray | None:
        if self._sampler.is_batched:
            self._draw(1 - len(self._loose))
            return self._loose.popleft() if self._loose else None
        size = self.setup.batch_size
        self._draw(size - sum(map(len, self._loose)))
        numbers = np.concatenate([np.empty(0, np.int64), *self._loose])
        self._loose = deque([numbers[size:]])
        return numbers[:size] if len(numbers) >= (size if self._drop_last else 1) else None

    def _draw(self, wanted: int) -> None:
        if wanted <= 0 or self.has_ended:
            return
        sampler, got = self._sampler, 0
        with sampler.changing_itself():
            items: Any = itertools.islice(self._items, wanted)
            for each in items if sampler.is_batched else [list(items)]:  # a list may be used again
                self._loose.append(numbers := sampler.numbers(each, self._count))
                self.checksum = zlib.crc32(numbers.astype("<i8").data, self.checksum)
                got += 1 if sampler.is_batched else len(numbers)
        self.has_ended = got < wanted
        self.drawn += got + self.has_ended


@dataclass(frozen=True)
class SampledSchedule(Schedule):
    """It ends with the epoch, as nothing of the next may be drawn before the loop asks for it."""

    feed: Feed = field(kw_only=True)
    source: Composition = field(kw_only=True)

    def steps_left(self, position: Position) -> int:
        return self.feed.steps_left(position)

    def steps_after(self, epoch: int, over: History) -> int:
        return self.feed.steps or 0

    def batch_sizes(self, position: Position) -> Iterator[int]:
        return (len(batch) for _, batches in self.feed.listen() for batch in batches)

    def windows(self, position: Position) -> Iterator[Window]:
        return (window_of(self, self.source, position, each) for each in self.feed.listen())

    def hang_up(self) -> None:
        self.feed.hang_up()


def window_of(schedule: Schedule, source: Composition, position: Position, group: Group) -> Window:
    before, batches = group
    numbers = np.concatenate(batches)
    samples = source.selection.stored(source.places_of(numbers))
    copies = (before + np.arange(len(numbers))) * MAX_WORLD_SIZE + schedule.rank
    window = Window.of(position.epoch, samples, copies, scattered=True)
    return replace(window, seed=position.draw_seed(schedule.order.seed))
