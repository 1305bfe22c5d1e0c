"""Everything of a reader's that runs or holds memory. It never refers to the reader, so dropping
the reader stops it."""

import os
from typing import Any

from shardkit.plan.schedule import Position, Schedule
from shardkit.reading.decoders import open_decoder
from shardkit.reading.fetcher import Fetcher
from shardkit.reading.pipeline import Pipeline
from shardkit.reading.settings import Settings
from shardkit.reading.stats import Meter


class Engine:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pid = os.getpid()
        self._meter = Meter()
        self._pipeline: Pipeline | None = None
        self._keep_cached: bool | None = None
        self._recipe = settings.recipe()
        self.decoder = open_decoder(self._recipe, settings.decoder)

    @property
    def inherited(self) -> bool:
        """Whether this is a forked copy, which has none of the threads."""
        return os.getpid() != self._pid

    def pipeline_at(self, schedule: Schedule, position: Position) -> Pipeline:
        """The running pipeline, if it is about to deliver that very batch; else a new one."""
        running = self._pipeline
        if running and (running.schedule, running.position) == (schedule, position):
            return running
        self.stop_pipeline()
        settings = self._settings
        if self._keep_cached is None:
            self._keep_cached = settings.keeps_cached(schedule.layout.world_size)
        fetcher = Fetcher(
            settings.index, settings.crop, settings.order.seed, self._keep_cached, self._meter
        )
        self._pipeline = Pipeline(settings, schedule, position, fetcher, self.decoder, self._meter)
        return self._pipeline

    def stop_pipeline(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline and not self.inherited:
            pipeline.stop()

    def stats(self) -> dict[str, Any]:
        return {
            **self._meter.summary(self.decoder.busy_seconds()),
            "buffer_bytes": self._settings.buffer_bytes,
            "buffer_used_bytes": self._pipeline.buffered_bytes() if self._pipeline else 0,
            "page_cache": {None: self._settings.page_cache, True: "keep", False: "drop"}[
                self._keep_cached
            ],
            "decoder": self.decoder.name,
            "threads": self._recipe.threads,
            **self.decoder.stats(),
        }

    def close(self) -> None:
        self.stop_pipeline()
        if not self.inherited:
            self.decoder.close()
