"""Batches on a CUDA device.

conveyor.py   one thread and a side stream, which fill a few fixed slots and hand batches over
direct.py     pictures straight into a slot: by the GPU, or by the CPU through pinned memory
upload.py     whatever a host decoder made, such as a transform's results
"""

import dataclasses
import warnings
from collections.abc import Callable

import torch

from shardkit.errors import ShardkitError, ShardkitWarning
from shardkit.imaging.cuda.gpu import own_index
from shardkit.reading import ranks
from shardkit.reading.decoders.base import Decoder, Recipe
from shardkit.reading.decoders.cuda.direct import DirectDecoder
from shardkit.reading.decoders.cuda.upload import Uploader


def open_cuda_decoder(
    recipe: Recipe, wanted: str, open_host_decoder: Callable[[Recipe], Decoder]
) -> Decoder:
    index = own_index(recipe.device, ranks.local_rank())
    if recipe.transform is not None:
        on_host = dataclasses.replace(recipe, device=torch.device("cpu"))
        return Uploader(open_host_decoder(on_host), index)
    decoder = DirectDecoder(recipe, index)
    try:
        if wanted != "cpu":
            _use_gpu(decoder, insist=wanted == "gpu")
    except BaseException:
        decoder.close()
        raise
    return decoder


def _use_gpu(decoder: DirectDecoder, insist: bool) -> None:
    try:
        without_triton = decoder.decode_on_gpu()
    except Exception as error:
        extra = "cuda12" if str(torch.version.cuda).startswith("12") else "cuda13"
        news = (
            f"The GPU decoder does not work: {str(error) or repr(error)}. It needs Linux, an "
            f"NVIDIA GPU and `pip install 'shardkit[{extra}]'`. "
            'Pass decoder="cpu" to do without it.'
        )
        if insist:
            raise ShardkitError(news) from error
        concern = f"{news} Decoding on the CPU."
    else:
        concern = without_triton and (
            f"Triton does not work ({without_triton}), so the GPU decoder resizes with PyTorch, "
            "which is much slower. Install the Triton that PyTorch asks for, a C compiler and "
            "Python's headers."
        )
    if concern:
        warnings.warn(concern, ShardkitWarning, stacklevel=7)
