"""Regions of JPEGs into the caller's memory, by nvImageCodec."""

from ctypes import byref, c_size_t, c_void_p

import numpy as np

from shardkit.imaging.cuda import nvimgcodec as nv
from shardkit.imaging.cuda.gpu import Gpu

# Where a JPEG is, its size by the index, the region wanted, and where its H,W,3 bytes go.
_COLUMNS = ("data", "size", "width", "height", "left", "top", "right", "bottom", "target")
REQUEST = np.dtype([(name, "i8") for name in _COLUMNS])

# Where there is a JPEG engine, it takes this much of a round, as in DALI. CUDA kernels take the
# rest, if there are enough threads to undo its Huffman coding meanwhile.
_HARDWARE_SHARE, _THREADS_TO_SHARE = 0.65, 4


class JpegDecoder:
    """On a GPU there is no CPU backend, so that a broken nvJPEG shows instead of being slow."""

    def __init__(self, gpu: Gpu, threads: int, most: int, scratch: tuple[int, int, int]) -> None:
        """Up to `most` pictures a call, with `scratch` (count, width, height) set aside."""
        self._nv = nv.library()
        on_gpu = gpu.device.type == "cuda"
        hardware = _HARDWARE_SHARE if threads >= _THREADS_TO_SHARE else 1
        shares = {nv.BACKEND_KIND_HW_GPU_ONLY: hardware, nv.BACKEND_KIND_HYBRID_CPU_GPU: 1}
        backends = [
            nv.Backend(
                kind=kind,
                params=nv.BackendParams(
                    load_hint=share, load_hint_policy=nv.LOAD_HINT_POLICY_FIXED
                ),
            )
            for kind, share in (shares if on_gpu else {nv.BACKEND_KIND_CPU_ONLY: 1}).items()
        ]
        execution = nv.ExecutionParams(
            max_num_cpu_threads=threads,
            device_id=gpu.index if on_gpu else nv.DEVICE_CPU_ONLY,
            num_backends=len(backends),
            backends=(nv.Backend * len(backends))(*backends),
        )
        # Before 13.2, nvJPEG gets a region's outermost pixels wrong, and regions are declined
        # unless this allows them. The caller asks for a margin.
        options = (
            ":fancy_upsampling=1 :enable_roi_fancy_upsampling=1 :preallocate_batch_size={} "
            ":preallocate_width_hint={} :preallocate_height_hint={}".format(*scratch)
        )
        self._decoder = c_void_p()
        self._nv.call(
            "DecoderCreate",
            self._nv.instance,
            byref(self._decoder),
            byref(execution),
            options.encode(),
        )
        # The library refills a handle that is not null, so these are made once.
        self._wholes, self._regions, self._images = np.zeros((3, most), np.uintp)
        self._params = nv.DecodeParams(apply_exif_orientation=0)
        self._found = nv.ImageInfo()
        self._view = nv.CodeStreamView(region=nv.Region(ndim=2))
        self._target = nv.ImageInfo(
            color_spec=nv.COLORSPEC_SRGB,
            sample_format=nv.SAMPLEFORMAT_I_RGB,
            orientation=nv.Orientation(),
            num_planes=1,
            buffer_kind=(
                nv.IMAGE_BUFFER_KIND_STRIDED_DEVICE if on_gpu else nv.IMAGE_BUFFER_KIND_STRIDED_HOST
            ),
            cuda_stream=gpu.stream_handle if on_gpu else None,
        )
        self._target.plane_info[0] = nv.ImagePlaneInfo(
            num_channels=3, sample_type=nv.SAMPLE_DATA_TYPE_UINT8
        )

    def decode(self, requests: np.ndarray) -> np.ndarray:
        """Which were decoded. On return the JPEGs have been read, and the side stream is made to
        wait for the pixels. The targets may be written at once, whatever that stream has queued.
        """
        decoded = np.zeros(len(requests), bool)
        if not (rows := self._describe(requests)):
            return decoded
        call, future = self._nv.call, c_void_p()
        handles = self._regions.ctypes.data, self._images.ctypes.data
        call(
            "DecoderDecode", self._decoder, *handles, len(rows), byref(self._params), byref(future)
        )
        statuses = np.zeros(len(rows), np.uint32)
        try:
            call("FutureWaitForAll", future)
            call("FutureGetProcessingStatus", future, statuses.ctypes.data, byref(c_size_t()))
        finally:
            call("FutureDestroy", future)
        decoded[rows] = statuses == nv.PROCESSING_STATUS_SUCCESS
        return decoded

    def close(self) -> None:
        self._nv.DecoderDestroy(self._decoder)
        for handle in filter(None, self._images.tolist()):
            self._nv.ImageDestroy(handle)
        for handle in filter(None, self._regions.tolist() + self._wholes.tolist()):
            self._nv.CodeStreamDestroy(handle)

    def _describe(self, requests: np.ndarray) -> list[int]:
        """Fill a set of handles for each JPEG whose header is in order, and return their rows."""
        library, instance = self._nv, self._nv.instance
        rows: list[int] = []
        wholes, regions, images = (
            handles.ctypes.data for handles in (self._wholes, self._regions, self._images)
        )
        found, view, target = byref(self._found), byref(self._view), byref(self._target)
        stored, plane = self._found.plane_info[0], self._target.plane_info[0]
        start, end = self._view.region.start, self._view.region.end
        for row, request in enumerate(requests.tolist()):
            data, size, width, height, left, top, right, bottom, self._target.buffer = request
            start[0], start[1], end[0], end[1] = top, left, bottom, right
            plane.width, plane.height = right - left, bottom - top
            plane.row_stride = 3 * (right - left)
            offset = len(rows) * self._wholes.itemsize
            if not (
                library.CodeStreamCreateFromHostMem(instance, wholes + offset, data, size, None)
                or library.CodeStreamGetImageInfo(whole := self._wholes.item(len(rows)), found)
                or (self._found.codec_name, stored.width, stored.height) != (b"jpeg", width, height)
                or library.CodeStreamGetSubCodeStream(whole, regions + offset, view)
                or library.ImageCreate(instance, images + offset, target)
            ):
                rows.append(row)
        return rows
