"""What drives Ray: a script that ray_pool.py runs as a child process.

    ray_host.py SOCKET WORKERS ADDRESS

It forks a Ray driver, which relays tasks from the socket, and stays behind as its keeper. When the
packer or the driver ends, by kill -9 too, the keeper removes every process and file of Ray's.
"""

import contextlib
import ctypes
import fcntl
import logging
import multiprocessing
import os
import pickle
import queue
import secrets
import shutil
import signal
import site
import socket
import sys
import tempfile
import threading
import time
import traceback
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

_PREFIX = "shardkit-"
_LONGEST_FOLDER = 34  # Ray's sockets lie in it, and a socket's path has a limit
_PR_SET_CHILD_SUBREAPER = 36


def keep(descriptor: int, workers: int, address: str) -> None:
    if sys.platform == "linux":  # adopt orphans, so that none gets away
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    folder = _make_folder()
    driver = multiprocessing.get_context("fork").Process(
        target=_drive, args=(descriptor, workers, address, folder)
    )
    try:
        driver.start()
        os.close(descriptor)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: sys.exit())
        wait([0, driver.sentinel])
        if address:
            driver.join(5)  # time to take leave of the cluster
    finally:
        _end_descendants()
        shutil.rmtree(folder, ignore_errors=True)


def _make_folder() -> Path:
    """A folder that stays locked while we live. Unlocked ones are from keepers that were killed."""
    parent = Path(tempfile.gettempdir())
    if len(os.fsencode(parent / f"{_PREFIX}12345678")) > _LONGEST_FOLDER:
        parent = Path("/tmp")
    for old in parent.glob(f"{_PREFIX}*/ray.lock"):
        with contextlib.suppress(OSError), open(old) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(old.parent)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(folder / "lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
        os.rename(folder / "lock", folder / "ray.lock")
    return folder


def _end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.2)


def _drive(descriptor: int, workers: int, address: str, folder: Path) -> None:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # or `uv run` uploads the current folder
    try:
        ray = _join(address, folder) if address else _start_private(workers, folder)
    except Exception as error:
        connection.send((0, "failed", str(error).strip() or repr(error), 0))
        return
    os.chdir(folder)

    def reply(ticket: int, outcome: str, value: Any) -> None:
        cores = int(ray.cluster_resources().get("CPU", 0)) if address else workers
        connection.send((ticket, outcome, value, cores))

    def report() -> None:
        lost = ray.exceptions
        deaths = (lost.WorkerCrashedError, lost.OutOfMemoryError, lost.NodeDiedError)
        deaths += (lost.ObjectLostError, lost.LocalRayletDiedError)  # type: ignore[assignment]
        try:
            while True:
                ticket, future = finished.get()
                if (error := future.exception()) is None:
                    reply(ticket, *future.result())
                else:
                    cause = str(getattr(error, "cause", error)).strip().partition("\n")[0]
                    reply(ticket, "died" if isinstance(error, deaths) else "failed", cause)
        except ConnectionError:
            pass  # the packer has gone, as the main thread is finding out
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # the packer must not wait for ever

    finished: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
    # The packer does the retrying: Ray's would hide which input kills workers.
    call = ray.remote(num_cpus=1, max_retries=0)(shardkit_task)
    reply(0, "ready", None)
    threading.Thread(target=report, daemon=True).start()
    with contextlib.suppress(EOFError, OSError):
        while True:
            ticket = connection.recv()
            future = call.remote(connection.recv_bytes()).future()
            future.add_done_callback(lambda done, ticket=ticket: finished.put((ticket, done)))
    if address:
        ray.shutdown()


def shardkit_task(pickled: bytes) -> tuple[str, bytes]:
    task = pickle.loads(pickled)
    try:
        return "returned", pickle.dumps(task(), 5)
    except Exception as error:
        trace = "".join(traceback.format_tb(error.__traceback__))
        error.add_note(f"In a Ray worker on {socket.gethostname()}:\n{trace}")
        return "raised", pickle.dumps(error)


def _join(address: str, folder: Path) -> Any:
    """The cluster's own network and token settings hold."""
    if address == "local":
        raise ValueError("that is no cluster's address.")
    where = urlsplit(address if "://" in address else f"//{address}")
    if where.port:  # Ray would keep trying for many minutes
        socket.create_connection((where.hostname, where.port), timeout=20).close()
    # Ray puts this folder first on its workers' path, where a checkout would hide their shardkit.
    if not Path(__file__).parents[2].samefile("."):
        os.chdir(folder)
    import ray

    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    return ray


def _start_private(workers: int, folder: Path) -> Any:
    """An instance that listens on loopback only, contacts nothing and writes only in `folder`."""
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]  # they are meant for another cluster
    os.environ.update(
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # loopback only, on Linux too
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",  # other users of this machine can reach loopback
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_TMPDIR=str(folder),
        RAY_worker_niceness="0",
        RAY_enable_metrics_collection="0",
        # A part of Ray that finds another not yet listening would sleep for a second.
        RAY_raylet_client_connect_timeout_milliseconds="10",
        RAY_raylet_client_num_connect_attempts="3000",
        PYTHONUSERBASE=site.getuserbase(),
        HOME=str(folder),
        TMPDIR=str(folder),
        no_proxy="*",
        no_grpc_proxy="*",
        OMP_NUM_THREADS="1",
    )
    os.chdir(folder)
    # Without this file, Ray's API server asks cloud metadata addresses where it is running.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    _hide_dashboard_libraries(folder / "modules")
    import ray

    ray.init(
        "local",
        num_cpus=workers,
        num_gpus=0,
        resources={"TPU": 0},  # on finding one, Ray would ask a metadata address about it
        object_store_memory=min((workers + 2) * 160 << 20, psutil.virtual_memory().total // 5),
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
    )
    services = [p for p in psutil.Process().children() if p.name() in ("raylet", "gcs_server")]
    threading.Thread(target=_end_with, args=[services], daemon=True).start()
    return ray


def _hide_dashboard_libraries(folder: Path) -> None:
    """Have Ray run as it does without its `default` extra, by hiding one library of that extra.

    With the extra, Ray serves HTTP on fixed ports even when the dashboard is off, and in 2.53 one
    of those servers accepts jobs without the token.
    """
    folder.mkdir()
    (folder / "prometheus_client.py").write_text("raise ModuleNotFoundError(name=__name__)")
    sys.path.insert(0, str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])


def _end_with(services: list[psutil.Process]) -> None:
    """Without its raylet or its control store, Ray would leave tasks waiting for minutes."""
    with contextlib.suppress(psutil.Error):
        while all(service.status() != psutil.STATUS_ZOMBIE for service in services):
            time.sleep(0.5)
    print("One of Ray's own processes has ended.", file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    keep(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
