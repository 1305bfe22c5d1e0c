"""The rules of passes: where each iterator starts, and which one a checkpoint saves.

A pass is a *look* until it is asked for a second batch, and a *loop* from then on. Passes that
follow one another share a *lane*. One that begins beside an open loop gets another lane, which
leaves no trace once that loop goes on.
"""

from dataclasses import dataclass, replace

from shardkit.plan.position import Position

_NOWHERE = Position()  # until a pass begins


@dataclass(eq=False)
class Pass:
    """One iterator. Whichever thread drops it clears `is_open`, and need do no more."""

    made: int  # times are those of its `Passes`
    endless: bool  # it runs across epochs, from wherever the last pass stopped
    is_open: bool = True
    began: int = 0
    start: Position = _NOWHERE
    position: Position = _NOWHERE  # of its next batch
    lane: "_Lane | None" = None

    @property
    def is_over(self) -> bool:
        return not self.endless and self.position.epoch != self.start.epoch


class _Lane:
    def __init__(self, start: Position) -> None:
        self.loop: Pass | None = None
        self.looks: list[Pass] = []  # since the loop last moved
        self.overtaken: list[Pass] = []  # looks, or loops at their first step with one inside
        self.settle(start, start)

    def settle(self, rest: Position, upcoming: Position) -> None:
        self.rest = rest  # where the last pass ended or broke off
        self.upcoming = self.before_looks = upcoming  # where the next one starts
        self.first_look = 0  # when the first of those in a row was made

    @property
    def open_loop(self) -> Pass | None:
        return self.loop if self.loop and self.loop.is_open and not self.loop.is_over else None

    @property
    def lead(self) -> Pass | None:
        return self.open_loop or next((e for e in reversed(self.looks) if e.is_open), None)

    def start_for(self, new: Pass) -> Position:
        """Trainers call iter() early, and looks that come after that do not move it."""
        if new.endless:
            return self.rest
        return self.before_looks if new.made < self.first_look else self.upcoming

    def count_look(self, look: Pass) -> None:
        self.looks = [*(each for each in self.looks if each.is_open), look]
        if self.first_look:
            self.rest, self.upcoming = look.position, look.start.next_epoch()
        self.first_look = self.first_look or look.made

    def promote(self, loop: Pass) -> None:
        """Of two passes from one start, the older goes on undisturbed."""
        for other in (*self.looks, self.loop):
            if other and other.began > loop.began and other.start == loop.start:
                other.position = other.position.redrawn(other.made)
        self.overtaken = [each for each in self.looks if each.began < loop.began]
        self.loop, self.looks = loop, []


class Passes:
    def __init__(self, start: Position) -> None:
        self._time = 0
        self.load(start)

    @property
    def position(self) -> Position:
        """What a checkpoint saves."""
        own = self._lanes[0]
        return lead.position if (lead := own.lead) else own.rest

    @property
    def upcoming(self) -> Position | None:
        """Where a new loop starts. None if it would run beside another."""
        own = self._lanes[0]
        return None if own.open_loop else own.upcoming

    @property
    def is_under_way(self) -> bool:
        """Whether an iterator has delivered some of an epoch, and may go on."""
        return self._lanes[0].lead is not None and bool(self.position.history)

    @property
    def epochs_aside(self) -> int:
        """How many have been read since the open loop last moved."""
        if not (self._lanes[1:] and self._lanes[0].open_loop):
            return 0
        return self._lanes[1].rest.epoch - self.position.epoch - 1

    def foresee(self, epoch: int | None = None) -> Position:
        """Where the next batch is: an open iterator's, or a new one's after `set_epoch(epoch)`."""
        own = self._lanes[0]
        if epoch is not None:
            goes_on = epoch == self.position.epoch == own.upcoming.epoch
            return own.upcoming if goes_on else self.position.start_of(epoch)
        return lead.position if (lead := own.lead) else own.upcoming

    def load(self, position: Position) -> None:
        self._lanes = [_Lane(position)]
        self._moved = self._loaded = self._tick()

    def set_epoch(self, epoch: int) -> None:
        """An open loop runs to its end, as a DataLoader's would."""
        own, start = self._lanes[0], self.foresee(epoch)
        if epoch != self.position.epoch:
            self._lanes, self._moved = [_Lane(start)], self._tick()
            return
        if loop := own.open_loop:  # it may be the caller, or an iterator that was only kept
            own.looks, own.loop = [loop], None
        own.settle(own.rest if loop else start, start)
        self._lanes = [own]

    def make(self, endless: bool = False) -> Pass:
        return Pass(self._tick(), endless)

    def ask(self, asking: Pass) -> Position | None:
        """Where its next batch is, or None at its end."""
        lane = asking.lane
        if lane is None or (asking.endless and asking.began < self._moved):
            self._begin(asking)
            return asking.position
        if asking.began < self._loaded:
            return None
        if asking in lane.looks or asking in lane.overtaken:
            lane.promote(asking)
        self._follow(asking)
        return None if asking.is_over else asking.position

    def delivered(self, by: Pass, after: Position) -> None:
        assert by.lane
        is_first, by.position = by.position == by.start, after
        if is_first and not by.endless:
            by.lane.count_look(by)
        self._follow(by)

    def failed(self, loop: Pass) -> None:
        """The next pass tries the same samples again."""
        if (lane := loop.lane) and lane.loop is loop and not loop.endless:
            past = loop.start.past.after(loop.start.epoch)
            lane.settle(lane.rest, replace(loop.start, past=past))

    def __reduce__(self) -> tuple[type["Passes"], tuple[Position]]:
        """A copy has no iterators, so it is like a reader that loaded this one's state."""
        return Passes, (self.position,)

    def _begin(self, new: Pass) -> None:
        lane = self._free_lane(new)
        new.lane, new.began = lane, self._tick()
        new.start = new.position = lane.start_for(new)
        if new.endless:
            lane.promote(new)

    def _free_lane(self, new: Pass) -> _Lane:
        depth = 0
        while True:
            lane = self._lanes[depth]
            for look in lane.looks:
                if look.is_open and look.made < new.made < look.began:  # as zip() makes them
                    lane.promote(look)
                    self._follow(look)
                    break
            depth += 1
            if not (loop := lane.open_loop):
                del self._lanes[depth:]
                return lane
            if depth == len(self._lanes):
                self._lanes.append(_Lane(loop.position.aside()))

    def _follow(self, loop: Pass) -> None:
        lane, here = loop.lane, loop.position
        if not (lane and lane.loop is loop):
            return
        lane.looks = []
        lane.settle(here, here if loop.endless or loop.is_over else here.next_epoch())
        if lane in self._lanes:  # it takes the place of any loop beside which it has outlived
            before = self._lanes[: self._lanes.index(lane)]
            self._lanes = [*(each for each in before if each.open_loop), lane]

    def _tick(self) -> int:
        self._time += 1
        return self._time
