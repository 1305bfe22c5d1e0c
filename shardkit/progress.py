"""Progress on standard error."""

import sys

from tqdm import tqdm

from shardkit.text import printable


class Progress:
    def __init__(self, shown: bool | None) -> None:
        self._live = sys.stderr is not None and sys.stderr.isatty()
        self._shown = self._live if shown is None else shown

    def say(self, message: str) -> None:
        if self._shown:
            tqdm.write(printable(message), sys.stderr)

    def bar(self, label: str, total: int | None, unit: str, done: int = 0) -> tqdm:
        return tqdm(
            desc=printable(label),
            total=total,
            initial=done,
            unit=unit,
            unit_scale=unit == "B",
            smoothing=0.05,  # work arrives in lumps
            mininterval=0.2 if self._live else 30,  # spare log files
            maxinterval=60,
            position=None if self._live else 0,  # a nested bar would move the cursor
            disable=not self._shown,
        )
