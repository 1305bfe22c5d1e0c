"""For a batch without images: its labels, and the check that the images' decoder would make."""

import time
from typing import Any

import numpy as np

from shardkit.imaging.native import crc32
from shardkit.reading.decode.interface import (
    BadSample,
    BatchBuilder,
    Decoder,
    Encoded,
    Outputs,
    hand_over,
)


class LabelDecoder(Decoder):
    threads = 1  # the pipeline's own, so that no other decoder sees bytes that are not checked

    def __init__(self, device: Any) -> None:
        self.device, self.seconds = device, 0.0

    def begin(self, count: int) -> BatchBuilder:
        return _LabelBuilder(self)

    def busy_seconds(self) -> float:
        return self.seconds

    def close(self) -> None:
        pass


class _LabelBuilder(BatchBuilder):
    def __init__(self, decoder: LabelDecoder) -> None:
        self._decoder, self._labels = decoder, [np.empty(0, np.int64)]

    def add(self, part: Encoded) -> None:
        started, data = time.perf_counter(), part.buffer.data
        spans = part.tasks[["start", "size"]].tolist()
        wrong = part.tasks["checksum"] != [crc32(data[at : at + size]) for at, size in spans]
        if wrong.any():
            raise BadSample(int(part.indices[wrong.argmax()]), "its checksum does not match")
        self._labels.append(part.labels)
        self._decoder.seconds += time.perf_counter() - started

    def wait(self, seconds: float) -> bool:
        return True

    def result(self) -> Outputs:
        labels = hand_over(np.concatenate(self._labels), self._decoder.device)
        return {"images": None, "labels": labels}

    def cancel(self) -> None:
        pass
