"""The rules for dead workers, without the seconds that real ones cost."""

import pytest
from packing.support import ListPart, jpeg

from shardkit import ShardkitError
from shardkit.packing.options import PackOptions
from shardkit.packing.resize import END, ResizeSettings, ResizeTask, Span
from shardkit.sources.base import Item
from shardkit.storage import LocalStore
from shardkit.workers.pool import InProcessPool, WorkerDied


class Mortal(InProcessPool):
    def __init__(self, dies):
        self.dies = dies

    def collect(self):
        return (self._task, WorkerDied("gone")) if self.dies(self._task) else super().collect()


@pytest.fixture
def task(tmp_path):
    part = ListPart("all", [Item(i, f"{i}.jpg", jpeg(0)) for i in range(100)])
    settings = ResizeSettings(PackOptions(size=0, format="jpeg"), tmp_path, None)
    return ResizeTask([Span(("all", 0, END), part, part.size, 100)], settings, LocalStore(tmp_path))


def holds(task, *numbers):
    entries = (entry for span in task.batch for entry in span.entries())
    return any(isinstance(entry, Item) and entry.number in numbers for entry in entries)


def test_one_death_blames_no_file(task):
    deaths = iter([True, False])
    ((_, run),) = Mortal(lambda _: next(deaths)).run([task], divide=ResizeTask.divide)
    assert len(run.table) == 100


def test_exactly_the_deadly_files_are_skipped(task):
    pool = Mortal(lambda task: holds(task, 0, 41, 42, 99))
    runs = [run for _, run in pool.run([task], divide=ResizeTask.divide)]
    names = [skip.name for run in runs for skip in run.notes.skips]
    assert sorted(names) == ["0.jpg", "41.jpg", "42.jpg", "99.jpg"]
    assert sum(len(run.table) for run in runs) == 96
    edges = [edge for _, *ends in sorted(c for r in runs for c in r.notes.covers) for edge in ends]
    assert (edges[0], edges[-1]) == (0, END) and edges[1:-1:2] == edges[2::2]


@pytest.mark.parametrize("divide", [None, ResizeTask.divide])
def test_workers_that_always_die_end_the_pack(task, divide):
    with pytest.raises(ShardkitError):
        list(Mortal(lambda _: True).run([task], divide=divide))


def test_a_worker_without_the_shared_storage_says_so(task, tmp_path):
    tmp_path.rmdir()
    with pytest.raises(ShardkitError, match=r"cannot see .* same paths"):
        task()
