"""Dataset, Reader, and the threads that carry out a plan.

dataset     the public `Dataset`, over its `contents/`; `items` and `collating` serve a DataLoader
reader      the public `Reader`; `options`, `arguments` and `fidelity` check what it is given
engine      what a reader shares with each `iteration` over it
planner     this rank's schedule and state; `sampling/` for the caller's own order
pipeline    runs the four stages:
  fetch       a window of samples into memory; `carry` holds those that wait for their bucket
  views       a crop and augmentations for each sample
  decode/     pixels, masks, boxes and fields, on threads, in processes or on a GPU
  deliver     the caller's `Batch`, with its `provenance`
distributed/  ranks, and the checks that they agree
preview/      `Reader.preview`
"""
