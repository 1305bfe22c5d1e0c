"""The embedded Ray. A start costs seconds, so each test asks several things of one."""

import contextlib
import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from packing.offline import confined, offline
from packing.support import PACK, class_folder, contents, skipped, wait_for

from shardkit import pack
from shardkit.sources.base import EXAMPLES

pytestmark = pytest.mark.ray

FLAGS = ["--size=32", "--shard-size=1MB", "--workers=2", "--json"]
COUNT = 1200

# Loaded by every Python process of a test. A worker that meets one of these files crashes, as a
# decoder with a bug would, or waits for as long as the test wants the pack to stay unfinished.
TRAPS = """
import ctypes, os, resource, sys, time

def trapped(data, **options):
    if data == b"CRASH":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    while data == b"PAUSE" and os.path.exists(os.environ["PAUSE"]):
        with open(os.environ["PAUSE"] + f"-{os.getpid()}", "w"):
            time.sleep(0.05)
    return sys.modules["shardkit.packing.transcode"].transcode(data, **options)

if sys.argv[0].endswith("default_worker.py"):
    from shardkit.packing import resize
    resize.transcode = trapped
"""

CALLER = """
import os, signal, sys, ray, shardkit

ray.init("local", num_cpus=0, include_dashboard=False, object_store_memory=100 << 20)
kept = ray.put("the caller's")
os.environ["RAY_ADDRESS"] = "127.0.0.1:9"

def state():
    return dict(os.environ), [*map(signal.getsignal, (2, 15))], sys.excepthook, os.getcwd()

before = state()
result = shardkit.pack(*sys.argv[1:], size=32, shard_size="1MB", workers=3)
assert state() == before and ray.get(kept) == "the caller's" and result.workers == 3
"""


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """A source of several batches, and what packing it without Ray gives."""
    folder = tmp_path_factory.mktemp("ray")
    source = class_folder(folder / "source", COUNT, size=(200, 160))
    (source / "eel/pause.jpg").write_text("PAUSE")
    pack(source, folder / "whole", size=32, shard_size="1MB", workers=0)
    return source, contents(folder / "whole")


@pytest.fixture
def env(tmp_path):
    """With an empty home and temporary folder; the latter short enough for Ray's sockets."""
    (tmp_path / "home").mkdir()
    (tmp_path / "traps").mkdir()
    (tmp_path / "traps/sitecustomize.py").write_text(TRAPS)
    search_path = filter(None, [str(tmp_path / "traps"), os.environ.get("PYTHONPATH")])
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as temporary:
        yield {
            **os.environ,
            "HOME": str(tmp_path / "home"),
            "TMPDIR": temporary,
            "PYTHONPATH": os.pathsep.join(search_path),
            "PAUSE": str(tmp_path / "pause"),
        }


def run(command, env):
    done = subprocess.run(offline(command), env=env, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def paused_pack(source, dest, env):
    """A pack that has finished some work, and cannot end; and all its processes."""
    Path(env["PAUSE"]).touch()

    def paused():
        return any(dest.glob(".packing/work-*/split-/*.run")) and any(dest.parent.glob("pause-*"))

    command = offline([*PACK, source, dest, *FLAGS])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background jobs ignore Ctrl-C, and pass that on.
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as process:
        try:
            wait_for(lambda: process.poll() is not None or paused())
            assert process.poll() is None, process.stderr.read()
            yield process, psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
            Path(env["PAUSE"]).unlink(missing_ok=True)


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def leftovers(env):
    return os.listdir(env["HOME"]) + os.listdir(env["TMPDIR"])


def without_port_probes(trace):
    """To find a free port, Ray 2.53 binds a TCP socket to every interface, and then closes it."""
    tcp = re.findall(r"SOCK_STREAM.* = \d+<(socket:\[\d+\])>", trace)
    used = re.findall(r"(?:listen|connect|send\w+)\(\d+<(socket:\[\d+\])>", trace)
    probes = set(tcp) - set(used)
    bind = r"bind\(\d+<(socket:\[\d+\])>.*"
    return re.sub(bind, lambda call: "" if call[1] in probes else call[0], trace)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_ray_binds_and_contacts_loopback_only(packed, env, tmp_path):
    source, expected = packed
    calls = ["strace", "-f", "--seccomp-bpf", "-o", tmp_path / "calls"]
    calls += ["-e", "trace=socket,bind,listen,connect,sendto,sendmmsg"]
    calls += ["-y", "-e", "status=!detached"]  # name each socket, and keep each call on one line
    if subprocess.run([*calls, "true"], capture_output=True).returncode:
        pytest.skip("strace may not trace here")
    output = run([*calls, *PACK, source, tmp_path / "dest", *FLAGS], env)
    assert json.loads(output)["workers"] == 2 and contents(tmp_path / "dest") == expected
    trace = without_port_probes((tmp_path / "calls").read_text())
    found = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', trace)
    assert len(found) > 10 and "htons(53)" not in trace
    assert not [address for address in found if not ipaddress.ip_address(address).is_loopback]


def test_killed_workers_are_replaced_and_nothing_is_left(packed, env, tmp_path):
    source, expected = packed
    with paused_pack(source, tmp_path / "dest", env) as (process, family):
        workers = [each for each in family if re.match("ray::(IDLE|shardkit)", each.name())]
        assert workers and leftovers(env)
        assert any("--minimal" in each.cmdline() for each in family), "Ray serves HTTP"
        for worker in workers:
            worker.kill()
        os.unlink(env["PAUSE"])
        assert process.wait(200) == 0, process.stderr.read()
        assert not alive(family) and not leftovers(env)
    assert contents(tmp_path / "dest") == expected


@pytest.mark.parametrize("blow", ["kill -9", "Ctrl-C", "kill -9 of all", "kill -9 of Ray"])
@pytest.mark.slow
def test_a_stopped_pack_cleans_up_and_carries_on(packed, env, tmp_path, blow):
    (source, expected), dest = packed, tmp_path / "dest"
    with paused_pack(source, dest, env) as (process, family):
        if blow == "Ctrl-C":
            os.killpg(process.pid, signal.SIGINT)
        elif blow == "kill -9 of Ray":
            next(each for each in family if each.name() == "raylet").kill()
        else:
            for each in [*family, process] if blow == "kill -9 of all" else [process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        _, message = process.communicate(timeout=100)
        assert process.returncode and "Traceback" not in message
        assert "carries on" in message or process.returncode == -signal.SIGKILL
        wait_for(lambda: not alive(family), 20)
    assert os.listdir(dest) == [".packing"]
    if blow == "kill -9 of all":  # nobody was left to remove Ray's folder: the next start does
        resumed = json.loads(run([*PACK, source, dest, *FLAGS], env))["datasets"][0]["resumed"]
    else:
        resumed = pack(source, dest, size=32, shard_size="1MB", workers=0).datasets[0].resumed
    assert 0 < resumed < COUNT and contents(dest) == expected and not leftovers(env)


def test_a_file_that_crashes_workers_is_isolated(env, tmp_path):
    source = class_folder(tmp_path / "source", 6)
    (source / "dog/deadly.jpg").write_text("CRASH")
    assert json.loads(run([*PACK, source, tmp_path / "dest", *FLAGS], env))["samples"] == 6
    (line,) = skipped(tmp_path / "dest")
    assert line["name"] == "dog/deadly.jpg" and "crashed the worker" in line["reason"]


def test_a_script_with_no_main_guard_and_a_ray_of_its_own(packed, env, tmp_path):
    source, expected = packed
    (tmp_path / "caller.py").write_text(CALLER)
    run(
        [sys.executable, tmp_path / "caller.py", source, tmp_path / "dest"],
        env | confined(tmp_path),
    )
    assert contents(tmp_path / "dest") == expected


def test_a_pack_that_ends_while_ray_starts_leaves_nothing(env, tmp_path):
    (tmp_path / "empty").mkdir()
    command = offline([*PACK, tmp_path / "empty", tmp_path / "dest", *FLAGS])
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)
    assert done.returncode == 1 and "empty" in done.stderr and "Traceback" not in done.stderr
    family = [p for p in psutil.process_iter(["environ"]) if p.info["environ"]]
    assert not alive(p for p in family if p.info["environ"].get("PAUSE") == env["PAUSE"])
    assert not leftovers(env)


def test_an_address_where_no_cluster_listens_fails_at_once(packed, env, tmp_path):
    command = [*PACK, packed[0], tmp_path / "dest", "--ray-address=127.0.0.1:6379"]
    done = subprocess.run(offline(command, required=True), env=env, capture_output=True, timeout=60)
    assert done.returncode == 1 and b"Cannot join the Ray cluster at 127.0.0.1" in done.stderr
    assert not (tmp_path / "dest").exists()


@pytest.mark.slow
def test_a_cluster_that_loses_a_node_gives_the_same_bytes(env, tmp_path):
    source = class_folder(tmp_path / "source", 2400, size=(200, 160))
    for path in list(source.glob("*/*.jpg"))[::60]:
        path.write_text("PAUSE")
    pack(source, tmp_path / "local", size=32, shard_size="1MB", workers=0)
    script = [sys.executable, Path(__file__).with_name("two_nodes.py"), source, tmp_path / "dest"]
    result = json.loads(run(script, env | confined(tmp_path)).splitlines()[-1])
    assert (result["tasks_lost"], result["opened"]) == (1, EXAMPLES)  # those tell the format
    assert contents(tmp_path / "dest") == contents(tmp_path / "local")
