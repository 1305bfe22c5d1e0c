"""A reader as one process among several.

ranks.py         which rank this is, from torch's `groups.py` or from the `launchers.py`
parallelism.py   signs that ranks hold one model between them, and so need the same batches
agreement.py     finds ranks that disagree, by comparing their `claims.py`
accelerating.py  what Accelerate expects of a loader
heap.py          finds the meshes and schedulers that those checks look at
"""
