"""Packing into a bucket, and the commands that take its URL."""

import json
import os
import subprocess
import sys
import threading

import pytest
from packing.offline import offline
from packing.support import class_folder
from support.servers import Front, forward, gcs_server, now_and_then, s3_server
from typer.testing import CliRunner

from shardkit import Dataset, ShardkitError, ShardkitWarning, UsageError, pack
from shardkit.cli import app
from shardkit.packing import gather, resize
from shardkit.storage import open_store
from shardkit.storage.remote import lease, retries

OPTIONS = {"shard_size": 40_000, "size": 32}
FLAGS = ["--shard-size", "40000", "--size", "32", "--quiet"]


@pytest.fixture(scope="module")
def make_bucket():
    with s3_server() as make:
        yield make


@pytest.fixture
def bucket(make_bucket, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)
    return make_bucket()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    class_folder(folder / "train", 45), class_folder(folder / "val", 6)
    (folder / "train/cat/bad.jpg").write_bytes(b"bad")
    return folder


@pytest.fixture(scope="module")
def wanted(source, tmp_path_factory):
    """The files of the same pack on a disk."""
    dest = tmp_path_factory.mktemp("local")
    pack(source, dest, **OPTIONS)
    return {str(p.relative_to(dest)): p.read_bytes() for p in dest.rglob("*") if p.is_file()}


def pack_into(bucket, source, front=None, **more):
    options = {**bucket.through(front), "max_retries": 8} if front else bucket.options
    return pack(source, f"{bucket.url}/out", storage_options=options, **{**OPTIONS, **more})


def test_a_bucket_gets_the_same_bytes_as_a_disk_despite_faults(bucket, source, wanted):
    with Front(forward(bucket.port)) as front:
        faults = [now_and_then(*each) for each in [(503, 11), ("drop", 13), ("lost answer", 7)]]
        front.fault = lambda *request: next(filter(None, [f(*request) for f in faults]), None)
        result = pack_into(bucket, source, front)
    assert bucket.contents("out") == wanted
    assert [each.path for each in result.datasets] == [
        f"{bucket.url}/out/{s}" for s in ("train", "val")
    ]
    assert {each.status for each in pack_into(bucket, source).datasets} == {"already packed"}


def test_google_cloud_storage(source, wanted):
    with gcs_server() as make:
        bucket = make()
        pack_into(bucket, source)
        assert bucket.contents("out") == wanted


def test_many_runs_are_merged_in_the_bucket(bucket, source, wanted, monkeypatch):
    batches = resize._batches

    def one_by_one(*arguments, **options):
        for batch in batches(*arguments, **options):
            spans = resize._single_entries(batch)
            yield from (spans[at : at + 8] for at in range(0, len(spans), 8))

    monkeypatch.setattr(resize, "_batches", one_by_one)
    monkeypatch.setattr(gather, "FAN_IN", 3)
    monkeypatch.setattr(gather, "FEW_READS", 1)
    pack_into(bucket, source)
    assert bucket.contents("out") == wanted


@pytest.mark.parametrize(
    "moment", ["shard-000001.tar.index", "train/shard-000001.tar", "val/manifest.json"]
)
@pytest.mark.slow
def test_a_killed_pack_is_absent_and_carries_on(bucket, source, wanted, moment, tmp_path):
    with Front(forward(bucket.port)) as front:

        def kill(method, target):
            if method == "PUT" and target.endswith(moment):
                process.kill()
                return "drop"
            return None

        front.fault = kill
        flag = ["--storage-options", json.dumps(bucket.through(front))]
        command = [sys.executable, "-m", "shardkit", "pack", source, f"{bucket.url}/out"]
        environment = {**os.environ, "TMPDIR": str(tmp_path)}
        process = subprocess.Popen([*command, *FLAGS, *flag], env=environment)
        assert process.wait(100) == -9
    unfinished = "val" if "val" in moment else "train"
    with pytest.raises(FileNotFoundError, match="not a packed dataset"):
        Dataset(f"{bucket.url}/out/{unfinished}", storage_options=bucket.options)
    assert not any(b"s3-secret" in data for data in bucket.contents("out").values())
    with pytest.raises(ShardkitError, match=r"unfinished pack.*--seed"):
        pack_into(bucket, source, seed=1)
    resumed = {each.split: each.resumed for each in pack_into(bucket, source).datasets}
    assert resumed[unfinished] == {"train": 45, "val": 6}[unfinished]
    assert bucket.contents("out") == wanted


def test_overwrite_repair_and_other_peoples_files(bucket, source, wanted):
    bucket.fs.pipe_file(f"{bucket.name}/out/notes.txt", b"mine")
    with pytest.raises(ShardkitError, match="holds something else"):
        pack_into(bucket, source, overwrite=True)
    bucket.fs.rm_file(f"{bucket.name}/out/notes.txt")
    pack_into(bucket, source / "val", shard_size=5000)
    bucket.fs.pipe_file(f"{bucket.name}/out/notes.txt", b"mine")
    with pytest.raises(ShardkitError, match="--overwrite"):
        pack_into(bucket, source)
    pack_into(bucket, source, overwrite=True)
    assert bucket.contents("out") == {**wanted, "notes.txt": b"mine"}
    bucket.fs.rm_file(f"{bucket.name}/out/train/shard-000001.tar")
    assert pack_into(bucket, source, repair=True).datasets[0].repaired == ("shard-000001.tar",)
    assert bucket.contents("out") == {**wanted, "notes.txt": b"mine"}


def test_of_many_who_ask_at_once_one_gets_the_lease(bucket, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.3)
    one_at_a_time, ask = threading.Lock(), forward(bucket.port)

    def atomically(*request):  # as S3 does, and moto does not
        with one_at_a_time:
            return ask(*request)

    def acquire(each):
        try:
            return each.acquire() or each
        except lease.Taken:
            return None

    with Front(atomically) as front:
        folder = open_store(f"{bucket.url}/x", bucket.through(front))
        (holder,) = filter(None, folder.each(acquire, [folder.lock() for _ in range(6)]))
        holder.release()
    assert not bucket.contents("x")


def test_a_server_without_conditional_writes_still_gives_the_lease(bucket):
    ask = forward(bucket.port)

    def plain(method, target, headers, body):
        return (501, {}, b"") if "If-None-Match" in headers else ask(method, target, headers, body)

    with Front(plain) as front:
        held = open_store(f"{bucket.url}/x", bucket.through(front)).lock()
        held.acquire()
        assert list(bucket.contents("x")) == ["lock-0"]
        assert any("If-None-Match" in request[2] for request in front.requests)
        held.release()


def test_a_second_pack_is_refused_while_the_first_lives(bucket, source, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.3)
    first = open_store(f"{bucket.url}/out/.packing", bucket.options).lock()
    first.acquire()
    with pytest.raises(ShardkitError, match="Another pack is writing"):
        pack_into(bucket, source, overwrite=True)
    first.check()
    first.release()
    assert not bucket.contents("out")


def test_a_lock_from_a_dead_machine_is_waited_out(bucket, source, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    note = {"owner": "gone", "machine": "another", "pid": 2**30}
    bucket.fs.pipe_file(f"{bucket.name}/out/.packing/lock-4", json.dumps(note).encode())
    with pytest.warns(ShardkitWarning, match="Waiting"):
        assert pack_into(bucket, source / "val").samples == 6
    assert not bucket.contents("out/.packing")


def test_a_pack_that_was_taken_for_dead_publishes_nothing(bucket, source):
    def outbid(method, target):
        if method == "PUT" and target.endswith(".tar.index"):
            bucket.fs.pipe_file(f"{bucket.name}/out/.packing/lock-1", b"{}")

    with Front(forward(bucket.port)) as front, pytest.raises(ShardkitError, match="taken over"):
        front.fault = outbid
        pack_into(bucket, source, front)
    left = bucket.contents("out")
    assert ".packing/lock-1" in left and all(name.startswith(".packing/") for name in left)


def test_wrong_destinations_are_explained(bucket, source):
    with pytest.raises(ShardkitError, match="no such bucket"):
        pack(source, "s3://missing/out", storage_options=bucket.options)
    with pytest.raises(ShardkitError, match="Check the storage options"):
        pack(source, f"{bucket.url}/out", storage_options={**bucket.options, "config_kwargs": 3})
    with Front(forward(bucket.port)) as front:
        with pytest.raises(UsageError, match="give a folder, s3:// or gs://"):
            pack(source, f"{front.url}/out")
        front.fault = lambda method, _: 403 if method == "PUT" else None
        with pytest.raises(ShardkitError, match="access is denied"):
            pack_into(bucket, source, front)
    with pytest.raises(UsageError, match="cannot take credentials") as caught:
        pack("s3://id:hidden@bucket/in", f"{bucket.url}/out", storage_options=bucket.options)
    assert "hidden" not in str(caught.value)


def test_info_verify_and_bench_io_take_a_url(bucket, source):
    pack_into(bucket, source / "train")
    flags = [word for k, v in bucket.options.items() for word in ("--storage-options", f"{k}={v}")]

    def run(command, *more):
        result = CliRunner().invoke(app, [command, f"{bucket.url}/out", *flags, "--json", *more])
        assert "s3-secret" not in result.output
        return result.exit_code, json.loads(result.stdout)

    assert run("info")[1]["samples"] == 45
    assert run("verify", "--decode")[0] == 0
    bench = [sys.executable, "-m", "shardkit", "bench-io", f"{bucket.url}/out", "--seconds", "0.2"]
    done = subprocess.run([*bench, *flags], capture_output=True, text=True, check=True)  # it forks
    assert f"{bucket.url}/out" in done.stdout and "s3-secret" not in done.stdout + done.stderr
    bucket.fs.rm_file(f"{bucket.name}/out/shard-000001.tar")
    code, report = run("verify")
    assert (code, report["damaged"][0]["name"]) == (1, "shard-000001.tar")


# The server must be in Ray's network namespace, so both run in one child.
ON_RAY = """
import json, sys, shardkit
from support import servers
from shardkit.storage.remote import RemoteStore
uploaded, upload = [], RemoteStore.upload
RemoteStore.upload = lambda self, path, name: (uploaded.append(name), upload(self, path, name))
with servers.s3_server() as make:
    bucket = make()
    options = dict(storage_options=bucket.options, shard_size=40_000, size=32, workers=2)
    result = shardkit.pack(sys.argv[1], bucket.url + "/out", **options)
    files = {name: data.hex() for name, data in bucket.contents("out").items()}
print(json.dumps([result.workers, files, uploaded]))
"""


@pytest.mark.ray
def test_ray_workers_upload_for_themselves(source, wanted):
    environment = {**os.environ, "PYTHONPATH": os.path.dirname(os.path.dirname(__file__))}
    command = offline([sys.executable, "-c", ON_RAY, source])
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    workers, files, uploaded_by_driver = json.loads(done.stdout.splitlines()[-1])
    assert (workers, set(uploaded_by_driver)) == (
        2,
        {"fingerprints.bin", "index.bin", "original-sizes.bin", "skipped.jsonl"},
    )
    assert files == {name: data.hex() for name, data in wanted.items()}
