"""The device and the data that the checks run on, and their stand-ins for a rehearsal."""

import contextlib
import functools
import io
import os
import platform
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self
from unittest import mock

import torch
from bench import synthetic
from bench.repeat import find_images
from PIL import Image

import shardkit
from shardkit.imaging import native


class Bench(contextlib.ExitStack):
    batch, side, stored = 256, 224, 256  # as in ImageNet training
    training_batch = 128  # ResNet-50 then fits in 8 GB
    assorted_count, large = 192, (4000, 3000)
    small_budget = 16 << 20
    seconds = 10.0  # of one measurement
    model = "resnet50"

    def __init__(self, folder: Path, index: int | None, images: Path | None = None) -> None:
        """Without an `index` it takes the last device."""
        super().__init__()
        _require_kernel()
        count = self._device_count()
        self.folder, self.index = folder, count - 1 if index is None else index
        if not 0 <= self.index < count:
            sys.exit(f"PyTorch finds {count} CUDA devices. Without one, only --rehearse runs.")
        self.images = find_images(images)[: 8 * self.batch] if images else []
        self.device = torch.device("cuda", self.index)

    def __enter__(self) -> Self:
        torch.cuda.set_device(self.index)
        torch.zeros(1, device=self.device)
        return self

    def describe(self) -> dict[str, Any]:
        return {
            "device": self._device_name(),
            "cores": len(os.sched_getaffinity(0)),
            "Python": platform.python_version(),
            "torch": torch.__version__,
            "CUDA": torch.version.cuda,
            "C kernel": native.kernel.__file__,
        }

    def reader(self, dataset: Path, batch: int, **options: Any) -> shardkit.Reader:
        options = {"device": f"cuda:{self.index}", "shuffle": True, "seed": 0} | options
        return shardkit.Reader(dataset, batch, **options)

    @functools.cached_property
    def typical(self) -> Path:
        """What `shardkit pack` makes of ImageNet."""
        pictures = [path.read_bytes() for path in self.images]
        return synthetic.write_dataset(
            self.folder / "typical", 4, 8 * self.batch, self.stored, pictures=pictures
        )

    @functools.cached_property
    def doubled(self) -> Path:
        """The same, packed at twice the size."""
        pictures = [path.read_bytes() for path in self.images[: self.batch]]
        return synthetic.write_dataset(
            self.folder / "doubled", 4, 2 * self.batch, 2 * self.stored, pictures=pictures
        )

    @functools.cached_property
    def lossless(self) -> Path:
        """Compressed PNGs, which are the CPU's."""
        return synthetic.write_dataset(self.folder / "png", 1, self.batch // 4, 128, "png")

    @functools.cached_property
    def small(self) -> Path:
        """What `shardkit pack` makes of CIFAR."""
        pictures = [synthetic.photograph(32, 32, seed) for seed in range(self.batch)]
        return synthetic.write_dataset(
            self.folder / "small", 4, 8 * self.batch, 32, "png", pictures=pictures
        )

    @functools.cached_property
    def assorted(self) -> Path:
        """Distinct pictures of many sizes and kinds. One is too large for a small budget."""
        source = self.folder / "source"
        kinds = [("RGB", "4:2:0"), ("RGB", "4:2:2"), ("RGB", "4:4:4"), ("L", "4:4:4")]
        for i in range(self.assorted_count):
            size = (self.stored // 5 + i * step % (3 * self.stored) for step in (37, 53))
            jpeg = synthetic.photograph(*(self.large if i == 5 else size), seed=i)
            mode, subsampling = kinds[i % len(kinds)]
            (path := source / str(i % 7) / f"{i}.jpg").parent.mkdir(parents=True, exist_ok=True)
            picture = Image.open(io.BytesIO(jpeg)).convert(mode)
            picture.save(path, quality=90, subsampling=subsampling, restart_marker_rows=i % 3 // 2)
        with mock.patch.object(native, "kernel", None):  # which would give them all one layout
            shardkit.pack(source, self.folder / "assorted", size=0, workers=0)
        return self.folder / "assorted"

    @functools.cached_property
    def annotated(self) -> Path:
        """The assorted pictures, each with a mask and a box."""

        def samples() -> Iterator[dict[str, Any]]:
            for sample in shardkit.Dataset(self.assorted):
                mask = sample.image()[..., 0] // 64
                boxes = {"boxes": [[2, 3, mask.shape[1] - 1, 7]], "box_labels": [sample.label]}
                yield {"image": sample.fields["jpg"], "mask": mask, **boxes}

        shardkit.pack(samples(), self.folder / "annotated", size=0, workers=0)
        return self.folder / "annotated"

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.index)

    def sleep(self, seconds: float = 0.2) -> None:
        """Hold up the calling thread's stream, but not the thread, for about so long."""
        torch.cuda._sleep(int(1.5e9 * seconds))

    def before_step(self) -> None:
        """A real device runs the model in its stream's order by itself."""

    def timestamp(self) -> Any:
        """When the current stream gets here."""
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def other_stream(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(torch.cuda.Stream(self.index))

    def devices_in_use(self) -> list[int]:
        return list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))

    def driver_bytes(self) -> tuple[int, str]:
        """Device memory in use, with what PyTorch cannot see, and who says so."""
        with contextlib.suppress(Exception):  # NVML is missing, or a container hides process ids
            import pynvml

            pynvml.nvmlInit()
            uuid = torch.cuda.get_device_properties(self.index).uuid
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
                if process.pid == os.getpid() and process.usedGpuMemory:
                    return process.usedGpuMemory, "NVML, for this process"
            return pynvml.nvmlDeviceGetMemoryInfo(handle).used, "NVML, for the whole device"
        free, total = torch.cuda.mem_get_info(self.index)
        return total - free, "CUDA, for the whole device"

    def _device_count(self) -> int:
        return torch.cuda.device_count()

    def _device_name(self) -> str:
        return torch.cuda.get_device_name(self.index)


class Rehearsal(Bench):
    batch, side, stored = 4, 32, 40
    training_batch = 2
    assorted_count, large = 12, (400, 300)
    small_budget = 1 << 20
    seconds = 0.1
    model = "shufflenet_v2_x0_5"

    def __enter__(self) -> Self:
        sys.path.append(str(Path(__file__).parents[3] / "tests"))
        from support.simulated_gpu import simulate

        self._cuda = self.enter_context(simulate(self._device_count()))
        self.device = torch.device("cpu")
        return self

    def synchronize(self) -> None:
        self._cuda.synchronize()

    def sleep(self, seconds: float = 0.2) -> None:
        """The simulation holds everything up already."""

    def before_step(self) -> None:
        self.synchronize()

    def timestamp(self) -> Any:
        now = time.perf_counter()
        return SimpleNamespace(now=now, elapsed_time=lambda later: 1000 * (later.now - now))

    def other_stream(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def devices_in_use(self) -> list[int]:
        return sorted(self._cuda.contexts)

    def driver_bytes(self) -> tuple[int, str]:
        return sum(self._cuda.pinned.values()), "the simulation, for pinned memory"

    def _device_count(self) -> int:
        return 2

    def _device_name(self) -> str:
        return "simulated"


def _require_kernel() -> None:
    if not native.kernel:
        native.warn_if_slow()  # with the loader's own complaint
        built = ", ".join(path.name for path in Path(native.__file__).parent.glob("_kernel.*.so"))
        sys.exit(
            f"The GPU decoder needs shardkit's C kernel, and Python {platform.python_version()} "
            f"cannot use it (built: {built or 'none'}). Install shardkit again, or make a folder "
            "for this Python with scripts/bundle_gpu_check.py."
        )
