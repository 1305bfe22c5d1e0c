"""The two stages, with all that they need. A pack, an append and a repair each run them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardkit.format.manifest import Shard
from shardkit.packing.destination import Destination
from shardkit.packing.gather import ShardPlan, gather
from shardkit.packing.options import PackOptions, restart_mcus_of
from shardkit.packing.resize import ResizeSettings, ResizeTask, SortKeys, resize
from shardkit.packing.runs import Resized
from shardkit.packing.workspace import SplitWork
from shardkit.progress import Progress
from shardkit.sources.base import Source
from shardkit.workers.pool import WorkerPool


@dataclass(frozen=True)
class Stages:
    dest: Destination
    options: PackOptions
    pool: WorkerPool
    progress: Progress
    landmark: Path
    task_type: type[ResizeTask] = ResizeTask

    def resize(
        self,
        source: Source,
        origin: Mapping[str, Any],
        work: SplitWork,
        *,
        shuffle: bool = True,
        only: tuple[int, ...] = (0,),
        watch: Callable[[Resized], None] = lambda _: None,
    ) -> Resized:
        """`origin` is that of the dataset that the samples are for.

        Without `shuffle`, the keys are the items' numbers, whatever the options say.
        """
        options = self.options
        keys = SortKeys.of(shuffle and options.shuffle, options.seed)
        format = options.format or source.default_format
        settings = ResizeSettings(
            options, format, keys, work.folder, self.landmark, only, restart_mcus_of(origin)
        )
        return resize(source, settings, work, self.pool, self.progress, watch, self.task_type)

    def gather(
        self, resized: Resized, plan: ShardPlan, wanted: Sequence[int], work: SplitWork
    ) -> list[Shard]:
        parallel = self.options.workers_read
        return gather(resized.runs, plan, wanted, work, self.pool, self.progress, parallel)
