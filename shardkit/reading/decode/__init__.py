"""The decode stage turns encoded samples into a batch's named outputs."""

import contextlib
from collections.abc import Iterator

import numpy as np

from shardkit.reading.contents.composition import Composition
from shardkit.reading.decode.annotations import AnnotationDecoder
from shardkit.reading.decode.arrays import ArrayDecoder
from shardkit.reading.decode.cpu import CpuDecoder
from shardkit.reading.decode.fields import FieldDecoder
from shardkit.reading.decode.interface import Decoder
from shardkit.reading.decode.labels import LabelDecoder
from shardkit.reading.distributed.ranks import share_of_cores
from shardkit.reading.options import BatchSpec, DecodeOptions, FieldOptions


def open_decoders(
    source: Composition,
    spec: BatchSpec,
    options: DecodeOptions,
    fields: FieldOptions,
    world_size: int,
) -> list[Decoder]:
    """One for each kind of output that is asked for. The first is that of the images."""
    threads = options.threads or share_of_cores(world_size)
    decoders = [_open_image_decoder(source, spec, options, threads)]
    with _closed_on_failure(decoders[0]):
        if spec.has_annotations and not spec.moves_annotations:
            decoders.append(_open_annotation_decoder(spec, options, threads))
        if fields.on_device:
            decoders.append(_on_device(spec, ArrayDecoder(fields, spec.device)))
    if fields.on_host:
        decoders.append(FieldDecoder(fields))
    return decoders


def _open_image_decoder(
    source: Composition, spec: BatchSpec, options: DecodeOptions, threads: int
) -> Decoder:
    if spec.has_transform:
        from shardkit.reading.decode.transform.decoder import TransformDecoder

        on_host = TransformDecoder(spec, options, source, threads)
        with _closed_on_failure(on_host):
            return _on_device(spec, on_host)
    if not spec.has_images:
        return _on_device(spec, LabelDecoder(spec.device))
    if spec.on_cuda or options.decoder == "gpu":
        from shardkit.reading.decode.cuda import open_cuda_decoder

        return open_cuda_decoder(spec, options, threads)
    return CpuDecoder(spec, threads)


def _open_annotation_decoder(spec: BatchSpec, options: DecodeOptions, threads: int) -> Decoder:
    if not (spec.on_cuda or options.decoder == "gpu"):
        return AnnotationDecoder(spec, threads)
    from shardkit.reading.decode.cuda import open_uploader

    return open_uploader(spec.device, AnnotationDecoder(spec, threads, np.int32), widen=True)


def _on_device(spec: BatchSpec, on_host: Decoder) -> Decoder:
    if not spec.on_cuda:
        return on_host
    from shardkit.reading.decode.cuda import open_uploader

    return open_uploader(spec.device, on_host)


@contextlib.contextmanager
def _closed_on_failure(decoder: Decoder) -> Iterator[None]:
    try:
        yield
    except BaseException:
        decoder.close()
        raise
