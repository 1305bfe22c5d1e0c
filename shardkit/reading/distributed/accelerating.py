"""What Accelerate learns from a DataLoader that it has prepared, and would not from a reader.

`prepare` hands a reader back untouched, so a loop speaks up itself. Nothing here imports
Accelerate or torch unless the program has.
"""

import contextlib
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

from shardkit.errors import UsageError
from shardkit.plan.position import Position
from shardkit.plan.schedule import Schedule
from shardkit.reading.distributed.heap import lasting_instances

_MOST_EPOCHS = 10_000
# For each scheduler, the epochs' lengths under which it has no end. To find that out takes a while.
_ENDLESS = weakref.WeakKeyDictionary[Any, set[tuple[int, int]]]()


class AccelerateLoop:
    """One iterator. While it is open, it is the `active_dataloader` of `GradientState`."""

    end_of_dataloader = False  # makes `accumulate` step
    remainder = 0  # no sample is repeated, so `gather_for_metrics` has none to drop

    def __init__(self, samples: int) -> None:
        self._samples, self._batches, self._steps = samples, 0, 0
        self._suspects: list[_Suspect] = []
        self._step, self._loop = contextlib.ExitStack(), contextlib.ExitStack()
        self._loop.push(self._step)
        self.close: Callable[[], Any] = lambda: None

    def delivering(self, schedule: Schedule, position: Position, length_was_asked: bool) -> None:
        """Unless `len(reader)` was asked, it cannot have sized a learning-rate schedule."""
        if "accelerate" not in sys.modules:
            return
        from accelerate.state import AcceleratorState, GradientState, PartialState, is_initialized

        if not is_initialized():
            return
        self._step.close()
        self._batches += 1
        if self._batches == 1:
            self._enter(GradientState())
        left, world_size = schedule.steps_left(position), schedule.setup.world_size
        self.end_of_dataloader = left == 1
        if world_size == 1 or (processes := AcceleratorState().num_processes) == 1:
            return
        if left <= 2 and self._samples % world_size and not schedule.order.drop_last:
            # The ranks' batches differ in size. `gather` would hang or crash; now it raises.
            self._step.callback(setattr, PartialState(), "debug", PartialState().debug)
            PartialState().debug = True
        if self._batches == 2 and length_was_asked:
            self._steps = schedule.steps_after(position.epoch, ())
            self._suspects = _suspects(self._steps, GradientState().num_steps, processes)
        for each in self._suspects:
            if each.is_mistaken(position.epoch + 1 - left / self._steps):
                # Only a step of its optimizer shows that this loop trains.
                self._step.enter_context(each.optimizer.register_step_pre_hook(each.refuse))

    def _enter(self, state: Any) -> None:
        state.dataloader_references = [*state.dataloader_references, self]
        self._loop.callback(_leave, state, weakref.ref(self))
        self.close = weakref.finalize(self, self._loop.close)  # at exit, while modules are whole


def _leave(state: Any, loop: "weakref.ref[AccelerateLoop]") -> None:
    others = (e for e in state.dataloader_references if e is not None and e is not loop())
    state.dataloader_references = [None, *others]


class _Suspect:
    """A prepared scheduler that ends after a whole number of the reader's epochs.

    Accelerate steps it once for each process. So either it was made that many times as long, or it
    runs out early.
    """

    def __init__(self, scheduler: Any, steps: int, accumulated: int, processes: int) -> None:
        self._scheduler, self._accumulated, self._processes = scheduler, accumulated, processes
        self.optimizer = scheduler.optimizer
        while hasattr(self.optimizer, "optimizer"):  # a wrapper takes no hooks
            self.optimizer = self.optimizer.optimizer
        self._began_at, self._batches = scheduler.last_epoch, 0
        self.end, epochs = _find_end(scheduler, steps, accumulated)
        self._per_epoch = math.ceil(steps / accumulated)
        # A right run may take more updates than it reckoned with, but a mistaken one takes double.
        unrounded = max(epochs, default=0) * self._per_epoch
        self._overrun = min(1.1 * max(self.end, unrounded), 1.5 * self.end)
        self._is_undivided = all(each % processes for each in (self.end, *epochs))
        self._is_plain = False

    def is_mistaken(self, epochs_done: float) -> bool:
        """Asked before each batch. Unless its length tells, only running out does."""
        scheduler, updates = self._scheduler, self._batches / self._accumulated
        self._batches += 1
        now = scheduler.last_epoch
        keeps_pace = updates >= 2 and now - self._began_at == updates * self._processes
        self._is_plain |= self._is_undivided and keeps_pace
        if hasattr(scheduler, "total_steps") and now >= self.end:  # where Accelerate stops it
            rates = [group["lr"] for group in self.optimizer.param_groups]
            if rates == scheduler.get_last_lr():  # no other has taken over
                now = epochs_done * self._per_epoch * self._processes
        return self._is_plain or now > self._overrun

    def refuse(self, *_: Any) -> None:
        raise UsageError(
            f"The learning-rate schedule is {self.end:,} steps long, and Accelerate takes "
            f"{self._processes} of them for each update, so it runs out early. Unlike a "
            "DataLoader's before `prepare`, len(reader) counts one process's steps: multiply the "
            "scheduler's lengths by `accelerator.num_processes`. If it is meant to run past its "
            "end, count in updates and leave it out of `prepare`."
        )


def _suspects(steps: int, accumulated: int, processes: int) -> list[_Suspect]:
    from accelerate.scheduler import AcceleratedScheduler

    found = (
        _Suspect(each.scheduler, steps, accumulated, processes)
        for each in lasting_instances(AcceleratedScheduler)
        if each.step_with_optimizer
        and not each.split_batches
        and hasattr(each.scheduler, "last_epoch")
    )
    return [each for each in found if each.end]


def _find_end(scheduler: Any, steps: int, accumulated: int) -> tuple[int, list[int]]:
    """Its length, and the numbers of epochs that scripts could have got that from; or 0."""
    if (steps, accumulated) in _ENDLESS.setdefault(scheduler, set()):
        return 0, []
    ends_at, updates = _end_test(scheduler), steps / accumulated

    def lengths(epochs: int) -> set[int]:
        rounded = (epochs * each for each in (steps, math.floor(updates), math.ceil(updates)))
        return {*rounded, epochs * steps // accumulated}

    for first in range(1, _MOST_EPOCHS):
        if ends := [each for each in lengths(first) if each > 1 and ends_at(each)]:
            end = min(ends)  # a cosine has later troughs
            return end, [each for each in range(first, _MOST_EPOCHS) if end in lengths(each)]
    _ENDLESS[scheduler].add((steps, accumulated))
    return 0, []


def _end_test(scheduler: Any) -> Callable[[int], bool]:
    """Whether the schedule is spent at a step: the rate is 0 from there on, or climbs again."""
    if not (functions := getattr(scheduler, "lr_lambdas", None)):
        return [_length_in(scheduler.state_dict())].__contains__

    def ends_at(step: int) -> bool:
        with contextlib.suppress(Exception):  # the caller's function need not reach this far
            before, at, after = (functions[0](step + offset) for offset in (-1, 0, 1))
            return bool(before > at and (at <= 0 < before or math.isclose(before, after)))
        return False

    return ends_at


def _length_in(state: dict[str, Any]) -> int | None:
    """Of one of torch's schedulers. One that may stay at a last rate above 0 has none."""
    if stages := state.get("_milestones"):  # SequentialLR
        last = _length_in(state["_schedulers"][-1])
        return last and stages[-1] + last
    decays_to_zero = "power" in state or state.get("end_factor") == 0
    return (
        state.get("total_iters") if decays_to_zero else state.get("T_max", state.get("total_steps"))
    )
