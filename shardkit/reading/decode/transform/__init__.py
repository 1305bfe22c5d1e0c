"""The caller's `transform` or `map`, run in worker processes because it holds the GIL.

    decoder -> pool -> process | worker: inputs, seed, call -> results -> decoder

`calls` and `targets` have the ways to call it, and each library that moves targets has a file.
Samples and results cross a socket (`wire`), so nothing needs /dev/shm.
"""
