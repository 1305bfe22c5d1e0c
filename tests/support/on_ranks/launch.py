"""Runs functions on four gloo ranks, each under a new process group. torch is imported once."""

import datetime
import gc
import multiprocessing
import os
import socket
import sys
import traceback
import warnings

import torch
import torch.distributed as dist

from shardkit import Reader, ShardkitWarning

SIZE = 4
TIMEOUT = datetime.timedelta(seconds=20)


def reader(batch_size=4, dataset=None, **options):
    """Of 103 samples, so by default each of four ranks takes seven steps."""
    return Reader(dataset or sys.argv[1], batch_size, **{"shuffle": True, "threads": 1, **options})


def gather(value):
    dist.all_gather_object(values := [None] * SIZE, value)
    return values


def start_group(store, rank):
    dist.init_process_group("gloo", store=store, rank=rank, world_size=SIZE, timeout=TIMEOUT)


def launch(cases):
    """Arguments: a dataset, and optionally the names of the cases to run."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    warnings.simplefilter("error", ShardkitWarning)
    cases = [case for case in cases if case.__name__ in sys.argv[2:] or not sys.argv[2:]]
    gc.freeze()  # so that a search of the heap is quick
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("fork").Process
        ranks = [process(target=_run, args=(cases, r, listener), daemon=True) for r in range(SIZE)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
    sys.exit(any(each.exitcode for each in ranks))


def _run(cases, rank, listener):
    torch.set_num_threads(1)
    host = {"is_master": True, "master_listen_fd": listener.fileno()} if rank == 0 else {}
    store = dist.TCPStore(*listener.getsockname(), timeout=3 * TIMEOUT, **host)
    failed = False
    for case in cases:
        start_group(dist.PrefixStore(case.__name__, store), rank)
        try:
            case(rank)
        except BaseException:
            failed = True
            print(f"{case.__name__} on rank {rank}: {traceback.format_exc()}", file=sys.stderr)
        store.set(f"{case.__name__} {rank}", "")
        store.wait([f"{case.__name__} {each}" for each in range(SIZE)])
        dist.destroy_process_group()
        gc.collect()
    if rank:
        store.set(f"left {rank}", "")
    else:
        store.wait([f"left {each}" for each in range(1, SIZE)])
    sys.exit(failed)
