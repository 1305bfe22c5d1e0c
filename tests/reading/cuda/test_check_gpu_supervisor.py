"""scripts/check_gpu.py with made-up parts that fail, crash and hang, and without torch."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[3] / "scripts"
# Its first argument lists the parts. `hangs` and `crashes` leave a process behind.
PROGRAM = """
import contextlib, ctypes, os, signal, sys, time, types
import check_gpu
from bench.gpu.report import Result, checked

class Bench(contextlib.ExitStack):
    def __init__(self, folder, index, images):
        super().__init__()
        if index:
            sys.exit("There is one device.")
    def describe(self):
        return {"device": "made up"}

def passes(bench):
    yield checked("right", True, pid=os.getpid())
    yield Result("quick", "missed", {})
peer = also_passes = passes

def skips(bench):
    yield Result("peer", "skip", {})

def fails(bench):
    yield checked("wrong", False)
    yield from passes(bench)

def raises(bench):
    yield from passes(bench)
    raise RuntimeError("illegal address")

def exits(bench):
    sys.exit(0)

def leave_a_child():
    if not (child := os.fork()):
        time.sleep(600)
    yield checked("so far", True, pid=os.getpid(), child=child)

def crashes(bench):
    yield from leave_a_child()
    os.kill(os.getpid(), signal.SIGKILL)

def hangs(bench):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    yield from leave_a_child()
    ctypes.PyDLL(None).sleep(600)  # with the GIL

def chatters(bench):
    while True:
        yield from passes(bench)

sys.modules["bench.gpu.bench"] = types.SimpleNamespace(Bench=Bench, Rehearsal=None)
names = sys.argv.pop(1).split()
check_gpu.PARTS = [check_gpu.Part(name, f"__main__:{name}", name == "peer") for name in names]
sys.exit(check_gpu.main())
"""

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the GPU path needs Linux"),
    pytest.mark.timeout(60),
]


def start(path, parts, *arguments):
    command = [sys.executable, "-c", PROGRAM, parts, "--json", path, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=SCRIPTS, env=os.environ | {"TMPDIR": path.parent}, **pipes)


@pytest.fixture
def check(tmp_path):
    """It reads the output to its end, so it returns only once every process is gone."""

    def run(*arguments):
        process = start(tmp_path / "gpu.json", *arguments)
        _, errors = process.communicate()
        assert os.listdir(tmp_path) == ["gpu.json"]
        report = json.loads((tmp_path / "gpu.json").read_text())
        return report | {"exit": process.returncode, "errors": errors}

    return run


def statuses(report):
    return [part["status"] for part in report["parts"].values()]


def workers(report):
    return [each["figures"]["pid"] for each in report["results"] if "pid" in each["figures"]]


def test_a_missed_aim_and_a_skipped_part_still_pass(check):
    report = check("passes skips also_passes")
    assert statuses(report) == ["passed", "skipped", "passed"]
    assert (report["verdict"], report["exit"]) == ("passed", 0)
    assert report["machine"] == {"device": "made up"} and len(set(workers(report))) == 1


def test_a_run_that_checked_nothing_does_not_pass(check):
    report = check("passes skips", "--only", "skips")
    assert (statuses(report), report["verdict"], report["exit"]) == (["skipped"], "incomplete", 1)


@pytest.mark.parametrize(
    "part, cause",
    [("fails", "wrong"), ("raises", "illegal address"), ("exits", "Exit"), ("crashes", "Killed")],
)
def test_a_broken_part_loses_no_other(check, part, cause):
    report = check(f"passes {part} also_passes")
    assert statuses(report) == ["passed", "failed", "passed"]
    assert (report["verdict"], report["exit"]) == ("failed", 1)
    (failure,) = (each for each in report["results"] if each["verdict"] == "FAIL")
    assert failure["check"] == part and cause in str(failure)


@pytest.mark.parametrize("part", ["raises", "peer"])
def test_a_process_whose_device_may_be_spoilt_is_not_used_again(check, part):
    first, second = workers(check(f"{part} passes"))
    assert first != second


def test_a_part_that_hangs_is_shown_and_passed_over(check):
    report = check("hangs passes", "--patience", "2")
    assert statuses(report) == ["failed", "passed"]
    assert "a hang" in str(report["results"]) and "in hangs" in report["errors"]


@pytest.mark.parametrize("part", ["hangs", "chatters"])
def test_the_time_limit_holds_and_is_no_pass(check, part):
    report = check(f"passes {part} also_passes", "--time-limit", "2")
    assert statuses(report) == ["passed", "unfinished", "not run"]
    assert (report["verdict"], report["exit"]) == ("incomplete", 1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_file_is_whole_at_every_moment_and_a_kill_ends_the_worker(tmp_path, number):
    process = start(path := tmp_path / "gpu.json", "passes chatters also_passes")
    for _ in range(200):
        assert process.stdout.readline()
        assert json.loads(path.read_text())["verdict"] == "incomplete"
    process.send_signal(number)
    process.communicate()
    report = json.loads(path.read_text())
    assert statuses(report) == ["passed", "unfinished", "not run"]
    assert process.returncode and report["verdict"] == "incomplete"


def test_a_worker_that_hangs_dies_with_a_killed_supervisor(tmp_path):
    process = start(path := tmp_path / "gpu.json", "hangs")
    assert any("so far" in line for line in process.stdout)
    (result,) = json.loads(path.read_text())["results"]
    os.kill(result["figures"]["child"], signal.SIGKILL)
    process.kill()
    process.communicate(timeout=30)  # the worker holds the output open while it lives


def test_a_device_that_is_not_there_stops_the_run_at_once(check):
    report = check("passes also_passes", "--device", "3")
    assert statuses(report) == ["failed", "not run"]
    assert report["exit"] == 2 and "There is one device." in report["errors"]


@pytest.mark.parametrize("name", ["folder", "missing/gpu.json"])
def test_a_file_that_cannot_be_written_is_refused_before_any_work(tmp_path, name):
    (tmp_path / "folder").mkdir()
    process = start(tmp_path / name, "passes")
    output, errors = process.communicate()
    assert process.returncode == 2 and name in errors and not output
