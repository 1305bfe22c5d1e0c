"""Decoders turn encoded samples into batches: a file for each way of doing it."""

from shardkit.reading.decoders.base import Decoder, Recipe
from shardkit.reading.decoders.cpu import CpuDecoder

DECODERS = ("auto", "cpu", "gpu")


def open_decoder(recipe: Recipe, wanted: str) -> Decoder:
    if recipe.device is not None and recipe.device.type == "cuda":
        from shardkit.reading.decoders.cuda import open_cuda_decoder

        return open_cuda_decoder(recipe, wanted, open_host_decoder)
    return open_host_decoder(recipe)


def open_host_decoder(recipe: Recipe) -> Decoder:
    """A decoder whose batches are in host memory."""
    if recipe.transform is not None:
        from shardkit.reading.decoders.transform.decoder import TransformDecoder

        return TransformDecoder(recipe)
    return CpuDecoder(recipe)
