"""The part of nvImageCodec's C interface that decodes. A test holds it to nvimgcodec.h.

The library's Python binding spends several times as long on each image, with the GIL that the
training loop needs. Importing it also starts CUDA on the importing thread's device.
"""

import ctypes
import functools
import importlib.util
from ctypes import byref, c_char, c_float, c_int, c_size_t, c_uint8, c_uint32, c_void_p
from pathlib import Path
from typing import Any, ClassVar

from shardkit.errors import ShardkitError

VERSION = (0, 9)  # the structures change between minor versions

DEVICE_CPU_ONLY = -99999
BACKEND_KIND_CPU_ONLY, BACKEND_KIND_HYBRID_CPU_GPU, BACKEND_KIND_HW_GPU_ONLY = 1, 3, 4
LOAD_HINT_POLICY_FIXED = 2
IMAGE_BUFFER_KIND_STRIDED_DEVICE, IMAGE_BUFFER_KIND_STRIDED_HOST = 1, 2
COLORSPEC_SRGB = 1
SAMPLEFORMAT_I_RGB = 8
SAMPLE_DATA_TYPE_UINT8 = 0x0802
PROCESSING_STATUS_SUCCESS = 1
DEBUG_MESSAGE_SEVERITY_ERROR, DEBUG_MESSAGE_SEVERITY_FATAL = 0x10000, 0x100000
DEBUG_MESSAGE_CATEGORY_ALL = 0x0FFFFFFF


class Structure(ctypes.Structure):
    TYPE: ClassVar[int]

    def __init__(self, **values: Any) -> None:
        super().__init__(self.TYPE, ctypes.sizeof(self), **values)


def _structure(name: str, number: int, /, **fields: Any) -> Any:
    head = {"struct_type": c_int, "struct_size": c_size_t, "struct_next": c_void_p}
    return type(name, (Structure,), {"TYPE": number, "_fields_": list((head | fields).items())})


# fmt: off
Properties = _structure("Properties", 1, version=c_uint32, cudart_version=c_uint32)
InstanceCreateInfo = _structure(
    "InstanceCreateInfo", 2, load_builtin_modules=c_int, load_extension_modules=c_int,
    extension_modules_path=c_void_p, create_debug_messenger=c_int, debug_messenger_desc=c_void_p,
    message_severity=c_uint32, message_category=c_uint32)
DecodeParams = _structure("DecodeParams", 5, apply_exif_orientation=c_int)
Orientation = _structure("Orientation", 7, rotated=c_int, flip_x=c_int, flip_y=c_int)
Region = _structure(
    "Region", 8, ndim=c_int, start=c_int * 5, end=c_int * 5, out_of_bounds_policy=c_int,
    out_of_bounds_samples=c_int * 10)
CodeStreamView = _structure(
    "CodeStreamView", 9, image_idx=c_size_t, region=Region, bitstream_offset=c_size_t)
ImagePlaneInfo = _structure(
    "ImagePlaneInfo", 12, width=c_uint32, height=c_uint32, row_stride=c_size_t,
    num_channels=c_uint32, sample_type=c_int, precision=c_uint8)
ImageInfo = _structure(
    "ImageInfo", 11, codec_name=c_char * 256, color_spec=c_int, chroma_subsampling=c_int,
    sample_format=c_int, orientation=Orientation, num_planes=c_uint32,
    plane_info=ImagePlaneInfo * 32, buffer=c_void_p, buffer_kind=c_int, cuda_stream=c_void_p)
BackendParams = _structure("BackendParams", 29, load_hint=c_float, load_hint_policy=c_int)
Backend = _structure("Backend", 17, kind=c_int, params=BackendParams)
ExecutionParams = _structure(
    "ExecutionParams", 30, device_allocator=c_void_p, pinned_allocator=c_void_p,
    max_num_cpu_threads=c_int, executor=c_void_p, device_id=c_int, pre_init=c_int,
    skip_pre_sync=c_int, num_backends=c_int, backends=ctypes.POINTER(Backend))
# fmt: on

# Each returns a status. "p" is a pointer, "i" an int and "z" a size_t.
SIGNATURES = {
    "GetProperties": "p",
    "InstanceCreate": "pp",
    "DecoderCreate": "pppp",
    "DecoderDecode": "pppipp",
    "DecoderDestroy": "p",
    "FutureWaitForAll": "p",
    "FutureGetProcessingStatus": "ppp",
    "FutureDestroy": "p",
    "CodeStreamCreateFromHostMem": "pppzp",
    "CodeStreamGetImageInfo": "pp",
    "CodeStreamGetSubCodeStream": "ppp",
    "CodeStreamDestroy": "p",
    "ImageCreate": "ppp",
    "ImageDestroy": "p",
}
_ARGUMENTS: dict[str, Any] = {"p": c_void_p, "i": c_int, "z": c_size_t}
_SLOW = ("Instance", "Decoder", "FutureWait")  # the calls that drop the GIL


class Library:
    """The functions, by their names without the prefix, and an instance with the codecs loaded."""

    def __init__(self, path: Path) -> None:
        slow, quick = ctypes.CDLL(str(path)), ctypes.PyDLL(str(path))
        for name, signature in SIGNATURES.items():
            function = (slow if name.startswith(_SLOW) else quick)[f"nvimgcodec{name}"]
            function.argtypes = [_ARGUMENTS[letter] for letter in signature]
            setattr(self, name, function)
        properties = Properties()
        self.call("GetProperties", byref(properties))
        if (found := divmod(properties.version // 100, 10)) != VERSION:
            raise ShardkitError("nvImageCodec is version {}.{}, not {}.{}".format(*found, *VERSION))
        wanted = InstanceCreateInfo(
            load_builtin_modules=1,
            load_extension_modules=1,
            create_debug_messenger=1,
            message_severity=DEBUG_MESSAGE_SEVERITY_ERROR | DEBUG_MESSAGE_SEVERITY_FATAL,
            message_category=DEBUG_MESSAGE_CATEGORY_ALL,
        )
        self.instance = c_void_p()
        self.call("InstanceCreate", byref(self.instance), byref(wanted))

    def call(self, name: str, *args: Any) -> None:
        if status := getattr(self, name)(*args):
            raise ShardkitError(f"nvimgcodec{name} failed with status {status}")


def folder() -> Path:
    """Where the package is installed. It is found without being imported."""
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nvimgcodec")
    if not spec or not spec.origin:
        raise ShardkitError("nvImageCodec is not installed")
    return Path(spec.origin).parent


@functools.cache
def library() -> Any:
    """The first call tries out the current CUDA device, so choose that first."""
    return Library(folder() / "libnvimgcodec.so.0")
