"""Two CPU ranks under torchrun, on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
from packing.offline import offline

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def torchrun(*arguments):
    """The running job. Whatever is left of it afterwards is killed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = offline([*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", *arguments])
    environment = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "OMP_NUM_THREADS": "1",
    }
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as job:
        try:
            yield job
        finally:
            kill(job)


def kill(job):
    if job.poll() is None:
        for process in (*psutil.Process(job.pid).children(recursive=True), job):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    job.wait()


def run_to_end(*arguments):
    with torchrun(*arguments) as job:
        output, _ = job.communicate(timeout=280)
    assert job.returncode == 0
    return output
