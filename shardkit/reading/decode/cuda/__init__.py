"""Batches on a CUDA device.

slots.py        the fixed device memory that batches are made in, and how they are handed over
direct.py       pictures straight into a slot: by the GPU, or by the CPU through pinned memory
self_check.py   what the GPU must get right before it is used
upload.py       whatever a host decoder made, such as masks or a transform's results
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from shardkit.errors import ShardkitError, warn
from shardkit.imaging import native
from shardkit.imaging.cuda import gpu
from shardkit.imaging.cuda.emulated import EmulatedGpu
from shardkit.reading.decode.cuda.direct import DirectDecoder
from shardkit.reading.decode.cuda.upload import Uploader
from shardkit.reading.decode.interface import Decoder
from shardkit.reading.distributed import ranks
from shardkit.reading.options import BatchSpec, DecodeOptions


def open_cuda_decoder(spec: BatchSpec, options: DecodeOptions, threads: int) -> Decoder:
    direct = functools.partial(DirectDecoder, spec, threads, options.gpu_bytes)
    if spec.device.type == "cpu":
        return _open_gpu_decoder(direct, EmulatedGpu)
    index = gpu.own_index(spec.device, ranks.local_rank())
    open_gpu, concern = functools.partial(gpu.Gpu, index), None
    if options.decoder != "cpu" and not spec.native_pixels:
        try:
            return _open_gpu_decoder(direct, open_gpu)
        except ShardkitError as error:
            if gpu.is_lost(index):
                raise ShardkitError(
                    f"{error} The fault has left cuda:{index} unusable in this process, so the CPU "
                    "cannot take over: start the program again."
                ) from error.__cause__
            if options.decoder == "gpu":
                raise
            concern = f"{error} Decoding on the CPU."
    with _setting_up(index):
        decoder = direct(open_gpu, on_gpu=False)
    try:
        if concern:
            warn(concern)
    except BaseException:  # warnings may be errors
        decoder.close()
        raise
    return decoder


def open_uploader(device: torch.device, on_host: Decoder, widen: bool = False) -> Decoder:
    if device.type == "cpu":
        return Uploader(on_host, EmulatedGpu, widen)
    index = gpu.own_index(device, ranks.local_rank())
    with _setting_up(index):
        return Uploader(on_host, functools.partial(gpu.Gpu, index), widen)


@contextlib.contextmanager
def _setting_up(index: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # what PyTorch raises for CUDA
        raise ShardkitError(f"Cannot set up batches on cuda:{index}: {error}") from error


def _open_gpu_decoder(direct: Callable[..., Decoder], open_gpu: Callable[[], gpu.Gpu]) -> Decoder:
    try:
        if native.kernel is None:
            raise ShardkitError("shardkit was installed without its C kernel")
        return direct(open_gpu, on_gpu=True)
    except Exception as error:
        extra = "cuda12" if str(torch.version.cuda).startswith("12") else "cuda13"
        raise ShardkitError(
            f"The GPU decoder does not work: {str(error) or repr(error)}. It needs Linux, an "
            f'NVIDIA GPU and shardkit[{extra}]. Pass decoder="cpu" to do without it.'
        ) from error
