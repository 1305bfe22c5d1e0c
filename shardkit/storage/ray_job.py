"""Handing a value to the other processes of the caller's own Ray job, by way of Ray's memory.

Ray Train and Tune write to disk with the pickler that also sends a task's arguments. So a pickle
gets only a receipt, which is worth nothing outside the job.
"""

import contextlib
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Receipt = tuple[str, str, bytes]  # the node, the job, and the pickled reference

_SECONDS = 60
_RECEIPTS: dict[tuple[str, str, str], Receipt] = {}
_inherited = False  # a fork has its parent's connection to Ray, and would hang on it


def deposit(name: str, value: object) -> Receipt | None:
    """None outside a Ray job. A name's value never changes."""
    if not (ray := _running_ray()):
        return None
    # Ray's client has no node, and a value may not pickle. The worker then says what it lacks.
    with contextlib.suppress(Exception):
        context = ray.get_runtime_context()
        place = context.get_node_id(), context.get_job_id()
        if (key := (name, *place)) not in _RECEIPTS:
            with ThreadPoolExecutor(1) as other:  # Ray may be amid a pickle on this thread
                reference = other.submit(lambda: ray.cloudpickle.dumps(ray.put(value))).result()
            _RECEIPTS[key] = (*place, reference)
        return _RECEIPTS[key]
    return None


def collect(receipt: Receipt | None) -> Any:
    """None in any other job, or if the process that deposited it has ended."""
    if not (receipt and (ray := _running_ray())):
        return None
    node, job, reference = receipt
    nodes = [each["NodeID"] for each in ray.nodes()]  # each cluster numbers its jobs from 1
    if node in nodes and job == ray.get_runtime_context().get_job_id():
        with contextlib.suppress(ray.exceptions.RayError):
            return ray.get(pickle.loads(reference), timeout=_SECONDS)
    return None


def _running_ray() -> Any:
    ray = sys.modules.get("ray")
    return ray if ray and not _inherited and ray.is_initialized() else None


def _after_fork() -> None:
    global _inherited
    ray = sys.modules.get("ray")
    _inherited = _inherited or (hasattr(ray, "is_initialized") and bool(_running_ray()))


os.register_at_fork(after_in_child=_after_fork)
