"""`shardkit verify`: the check of a dataset, with reading ahead and, if asked, decoding."""

import contextlib
from collections import deque

import numpy as np

from shardkit.errors import DataError
from shardkit.format import tar
from shardkit.format.annotations import BOXES, MASK, decode_boxes, decode_mask
from shardkit.format.arrays import is_array_member, view_array
from shardkit.format.checking import (
    DamagedFile,
    DamagedSample,
    Verification,
    check_dataset,
    raise_if_unavailable,
)
from shardkit.format.manifest import MANIFEST_NAME, Manifest, NoDataset, load_dataset
from shardkit.format.paired import stored_twin
from shardkit.imaging.augment.programs import Output, plain_programs
from shardkit.imaging.geometry import make_views
from shardkit.imaging.levels import Levels
from shardkit.imaging.paired import decode_part
from shardkit.imaging.tasks import make_tasks
from shardkit.progress import Progress
from shardkit.reading.decode.interface import BadSample, Encoded
from shardkit.reading.decode.pool import DecodeJob, DecodePool
from shardkit.reading.threads import ThreadPool
from shardkit.storage import Store
from shardkit.storage.machine import usable_cores
from shardkit.storage.store import Unavailable

_SIDE = 512  # a larger picture is shrunk as it is decoded, so a false size costs no memory


def verify(
    store: Store, decode: bool = False, progress: bool = False, *, expected: bool = False
) -> Verification:
    """Damage is a result. A server that does not answer is an error.

    So is a missing manifest, unless other files have shown that a dataset is `expected` there.
    """
    try:
        try:
            store, manifest, _ = load_dataset(store)
        except NoDataset:
            if not expected:
                raise
            cause = f"{store.describe(MANIFEST_NAME)} is missing. Restore it, or pack again."
            return Verification(store.location, damaged=[DamagedFile(MANIFEST_NAME, [cause])])
        except DataError as error:
            raise_if_unavailable(error)
            return Verification(store.location, damaged=[DamagedFile(MANIFEST_NAME, [str(error)])])
        with (
            Progress(progress).bar("Verifying", manifest.size, "B") as bar,
            contextlib.closing(ThreadPool("verify", store.parallel_reads)) as threads,
            contextlib.closing(DecodeCheck(manifest))
            if decode
            else contextlib.nullcontext() as decoder,
        ):
            return check_dataset(
                store, manifest, bar.update, submit=threads.submit, decoder=decoder
            )
    except Unavailable as error:
        raise DataError(f"Cannot verify {store.location}: {error}.") from error


class DecodeCheck:
    """Decodes samples with the Reader's own decoder, to see which ones it refuses.

    A job names only its first failure, so each sample gets its own.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._annotations, self._box_classes = manifest.annotations, len(manifest.box_classes)
        self._paired = manifest.paired
        self._levels = Levels.of(manifest.native_pixels)
        self._arrays = list(filter(is_array_member, manifest.fields))
        self._has_images = manifest.has_images
        self._most = 8 * usable_cores()
        self._failed: list[DamagedSample] = []
        self._pool = DecodePool(usable_cores())
        self._under_way: deque[DecodeJob] = deque()

    def tasks(self, records: np.ndarray) -> np.ndarray:
        """For samples that each have a buffer of their own."""
        return make_tasks(records, 0)

    def add(self, number: int, task: np.ndarray, span: memoryview) -> None:
        """`task` has one row."""
        width, height = int(task["width"][0]), int(task["height"][0])
        try:
            self._check_arrays(span)
            self._check_annotations(span, width, height)
        except ValueError as error:
            self._failed.append(DamagedSample(number, None, str(error)))
            return
        if not self._has_images:
            return
        x, y = min(width, _SIDE), min(height, _SIDE)
        views = make_views(1, (0, width, x, 0, x), (0, height, y, 0, y))
        programs = plain_programs(views, "box")  # a box leaves no pixel out
        zero = np.zeros(1, np.int64)
        part = Encoded(0, np.frombuffer(span, np.uint8), task, zero + number, zero)
        output = Output.in_new_memory(programs, self._levels)
        self._under_way.append(self._pool.decode(part, [output]))
        if len(self._under_way) > self._most:
            self._settle()

    def finish(self) -> list[DamagedSample]:
        while self._under_way:
            self._settle()
        failed, self._failed = self._failed, []
        return failed

    def close(self) -> None:
        while self._under_way:
            self._under_way.pop().cancel()
        self._pool.close()

    def _check_annotations(self, span: memoryview, width: int, height: int) -> None:
        fields = tar.read_fields(span) if self._annotations else {}
        if MASK in self._annotations:
            decode_mask(fields.get(MASK, b""), (height, width))
        for form in self._paired:
            decode_part(form, stored_twin(fields, form.name), (height, width))
        if BOXES in self._annotations:
            boxes, labels = decode_boxes(fields.get(BOXES, b""))
            if (boxes < 0).any() or (boxes[:, 2:] > (width, height)).any():
                raise ValueError("a box of it lies outside its image")
            if (labels < 0).any() or 0 < self._box_classes <= labels.max(initial=0):
                raise ValueError("a box of it has a label that is no class's")

    def _check_arrays(self, span: memoryview) -> None:
        for member, data in tar.read_fields(span, self._arrays).items() if self._arrays else ():
            try:
                if data:
                    view_array(data)
            except ValueError as error:
                raise ValueError(f"its {member} {error}") from None

    def _settle(self) -> None:
        job = self._under_way.popleft()
        job.finish()
        try:
            job.check()
        except BadSample as error:
            cause = f"it does not decode: {error.cause}"
            self._failed.append(DamagedSample(error.index, None, cause))
