"""JPEG decoding and resizing on a CUDA device.

kernels/      the kernels, in C that builds for the device and for the host
compiler.py   compiles them with NVRTC, and caches the result
driver.py     loads and launches them
gpu.py        devices, streams, events and memory, through torch.cuda
runtime.py    the few calls that torch.cuda lacks
emulated.py   a device on the CPU, for trying the kernels without a GPU
rounds.py     takes samples through them, as many at a time as fit in fixed memory
"""

EMULATE = "SHARDKIT_EMULATE_GPU"  # "1", or "shuffled" to run each launch's threads out of order
