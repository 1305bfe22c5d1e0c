"""Decoders turn encoded samples into batches: a file for each way of doing it."""

from shardkit.errors import UsageError
from shardkit.reading.decoders.base import Decoder, Recipe
from shardkit.reading.decoders.cpu import CpuDecoder

DECODERS = ("auto", "cpu", "gpu")


def open_decoder(recipe: Recipe, wanted: str) -> Decoder:
    if recipe.device is not None and recipe.device.type == "cuda":
        raise UsageError("CUDA devices are not supported yet.")
    return open_host_decoder(recipe)


def open_host_decoder(recipe: Recipe) -> Decoder:
    """A decoder whose batches are in host memory."""
    if recipe.transform is not None:
        from shardkit.reading.decoders.transform.decoder import TransformDecoder

        return TransformDecoder(recipe)
    return CpuDecoder(recipe)
