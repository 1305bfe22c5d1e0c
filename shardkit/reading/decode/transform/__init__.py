"""The caller's `transform` or `map`, run in worker processes because it holds the GIL.

    decoder -> pool -> process | worker: inputs, seed, call -> results -> decoder

`calls`, `targets` and `albumentations` are the ways to call it. Samples and results cross
a socket (`wire`), so nothing needs /dev/shm.
"""
