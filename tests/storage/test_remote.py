import asyncio
import base64
import json
import os
import pickle
import ssl
import subprocess
import sys
import threading
import time
import traceback
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.in_process import shardkit_command
from support.pictures import write_dataset
from support.servers import Front, deaf_address, files, forward, gcs_server, now_and_then, s3_server

from shardkit import (
    DataError,
    Dataset,
    RandomResizedCrop,
    Reader,
    ShardkitError,
    ShardkitWarning,
    UsageError,
)
from shardkit.cli.shared import parse_storage_options
from shardkit.storage import open_store
from shardkit.storage.remote import retries
from shardkit.storage.store import ShortRead
from shardkit.storage.urls import Url


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("web") / "a set", [40, 25, 35], captions=True)


@pytest.fixture(scope="module")
def bucket(folder):
    with s3_server() as make:
        bucket = make()
        bucket.upload(folder, "a set")
        yield bucket


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)


@pytest.fixture
def web(folder):
    with Front(files(folder.parent)) as front:
        yield front


@pytest.fixture(params=["http", "s3"])
def served(request, web, bucket):
    """A server that can be made to fail, the dataset's URL, and its options."""
    if request.param == "http":
        yield web, f"{web.url}/a%20set/", {}
    else:
        with Front(forward(bucket.port)) as front:
            yield front, f"{bucket.url}/a set/", bucket.through(front)


def epoch(location, **options):
    crop = RandomResizedCrop(16, flip=True)
    options = {"buffer_bytes": 300_000, "shuffle": True, "fields": "txt", **options}
    with Reader(location, 16, seed=0, crop=crop, **options) as reader:
        return [(b.indices.tolist(), b.images.tobytes(), list(b.labels), b.fields) for b in reader]


def test_batches_and_samples_equal_the_local_ones(folder, served):
    _, url, options = served
    for ranks in {}, {"rank": 1, "world_size": 3}:
        assert epoch(url, storage_options=options, **ranks) == epoch(folder, **ranks)
    dataset = Dataset(url, storage_options=options)
    assert list(dataset) == list(Dataset(folder))
    assert dataset[57] == Dataset(folder)[57]


def test_google_cloud_storage(folder):
    with gcs_server() as make:
        bucket = make()
        url = bucket.upload(folder, "set")
        assert epoch(url, storage_options=bucket.options) == epoch(folder)
        with pytest.raises(FileNotFoundError, match="not a packed dataset"):
            Dataset(f"{url}/no", storage_options=bucket.options)
        with Front(forward(bucket.port)) as front:
            front.fault = now_and_then("no ranges", 2)
            with pytest.warns(ShardkitWarning, match="ignores Range"):
                assert epoch(url, storage_options=bucket.through(front)) == epoch(folder)


def test_https_checks_the_certificate(folder, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    names = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with Front(files(folder)) as front:
        front.socket = context.wrap_socket(front.socket, server_side=True)
        url = front.url.replace("http", "https")
        with pytest.raises(DataError, match="certificate"):
            Dataset(url)
        trusting = {"ssl": ssl.create_default_context(cafile=certificate)}
        assert epoch(url, storage_options=trusting) == epoch(folder)


def test_other_file_systems_and_file_urls(folder):
    import fsspec

    fsspec.filesystem("memory").put(f"{folder}/", "/set", recursive=True)
    assert epoch("memory://set") == epoch(folder.as_uri()) == epoch(folder)


def test_a_state_carries_over_between_disk_and_bucket(folder, bucket):
    with Reader(folder, 16, shuffle=True) as local:
        batches = iter(local)
        next(batches)
        with Reader(f"{bucket.url}/a set", 16, shuffle=True, storage_options=bucket.options) as far:
            far.load_state_dict(local.state_dict())
            assert [list(b.indices) for b in far] == [list(b.indices) for b in batches]


@pytest.mark.parametrize("fault", ["drop", 503, 429, "cut", "short", "hang", "stall"])
def test_passing_faults_change_nothing(folder, served, fault):
    front, url, options = served
    front.fault = now_and_then(fault, 7 if fault in ("hang", "stall") else 3)
    options = {**options, "request_timeout": 0.4, "max_retries": 20}
    assert epoch(url, storage_options=options) == epoch(folder)


def test_a_server_that_ignores_ranges_works_with_a_warning(folder, served):
    front, url, options = served
    front.fault = lambda *_: "no ranges"
    with pytest.warns(ShardkitWarning, match="ignores Range"):
        assert epoch(url, storage_options=options) == epoch(folder)


def test_a_broken_download_carries_on_where_it_stopped(folder, web):
    faults = iter(["short", "short"])
    web.fault = lambda *_: next(faults, None)
    data = open_store(f"{web.url}/a%20set").read("shard-000000.tar", 1000, 8000)
    assert data == (folder / "shard-000000.tar").read_bytes()[1000:9000]
    assert [r[2]["Range"] for r in web.requests] == [f"bytes={n}-8999" for n in (1000, 5000, 7000)]


@pytest.mark.parametrize(
    ("fault", "cause"), [(503, "HTTP 503"), ("hang", "sent nothing for 0.2 s"), (403, "denied")]
)
def test_retries_are_bounded_and_the_error_names_the_shard(served, fault, cause):
    front, url, options = served
    dataset = Dataset(url, storage_options={**options, "max_retries": 2})
    dataset[40]
    dataset._index.store._timeout = 0.2
    front.requests.clear()
    front.fault = lambda _, target: fault if "shard-000001" in target else None
    with pytest.raises(DataError, match=f"shard-000001.tar.*{cause}"):
        dataset[41]
    assert sum("shard-" in r[1] for r in front.requests) == (1 if fault == 403 else 3)
    with pytest.raises(DataError, match=r"shard-000001\.tar"):
        epoch(dataset)


def test_wrong_bytes_are_never_delivered(served):
    front, url, options = served
    front.fault = lambda _, target: "flip" if "shard-000002" in target else None
    with pytest.raises(DataError, match=r"sample \d+ .*shard-000002.tar"):
        epoch(url, storage_options=options, fields=())


def test_missing_and_cut_files(folder, served):
    front, url, options = served
    with pytest.raises(FileNotFoundError, match="not a packed dataset"):
        Dataset(f"{url}elsewhere", storage_options=options)
    store, size = open_store(url, options), (folder / "index.bin").stat().st_size
    for offset in size - 5, size + 5:
        with pytest.raises(ShortRead) as caught:
            store.read("index.bin", offset, 10)
        assert caught.value.end == size
    front.fault = lambda _, target: 404 if "shard-000001" in target else None
    with pytest.raises(DataError, match=r"shard-000001\.tar: the shard is missing"):
        epoch(url, storage_options=options)


def test_a_wrong_address_fails_soon():
    with deaf_address() as address:
        for url, options in (address, {}), ("s3://b/x", {"anon": True, "endpoint_url": address}):
            with pytest.raises(DataError, match=r"manifest\.json.*3 tries"):
                Dataset(url, storage_options=options)


def test_reads_overlap_up_to_the_limit(web):
    web.delay = 0.05
    epoch(f"{web.url}/a%20set", storage_options={"parallel_reads": 3})
    assert web.most_active == 3


def test_a_window_does_not_wait_for_its_records(web):
    """The first window's bytes are held back until the second's records have been asked for."""
    dataset, asked = Dataset(f"{web.url}/a%20set"), threading.Semaphore(0)
    with Reader(dataset, 1, buffer_bytes=99_000, timeout=10) as reader:
        held = []

        def hold(method, target):
            if target.endswith("index.bin"):
                asked.release()
            elif not held:
                held.append(asked.acquire(timeout=5) and asked.acquire(timeout=5))

        web.fault = hold
        next(iter(reader))
    assert held == [True]


def test_secrets_reach_the_server_and_nothing_else(web, tmp_path):
    query = "Signature=sig%2Bnature%3D&Policy=a~b%2Fcde"
    url = web.url.replace("//", "//me:pass%40word@") + f"/a%20set?{query}"
    reader = Reader(url, 16, cache_dir=tmp_path, storage_options={"max_retries": 1})
    next(iter(reader))
    shown = [repr(reader.dataset), str(reader.state_dict()), str(reader.stats())]
    reader.close()
    login = "Basic " + base64.b64encode(b"me:pass@word").decode()
    assert all(r[1].endswith(f"?{query}") and r[2]["Authorization"] == login for r in web.requests)
    for fault in 403, 404, 503, 301, "drop", "cut", "flip":
        web.fault = lambda *_, fault=fault: fault
        with pytest.raises(ShardkitError) as caught:
            Dataset(url, storage_options={"max_retries": 1})
        shown += traceback.format_exception(caught.value)
    for bad in "s3://id:pass/word@bucket/x", "s3://id:password@bucket", "zip::https://a/?nature":
        with pytest.raises(UsageError) as caught:
            Dataset(bad)
        shown.append(str(caught.value))
    for path in tmp_path.rglob("*"):
        shown += [path.name, path.read_bytes().decode("latin-1") if path.is_file() else ""]
    for secret in "pass%40word", "pass@word", "pass/word", ":password", "nature":
        assert secret not in "".join(shown)


@given(st.text("ab:/@?#%[]. 1", max_size=12), st.text("ab/@?#:", max_size=6))
def test_no_url_shows_its_query(middle, end):
    try:
        shown = repr(Url.parse(f"https://{middle}?key=SECRET{end}"))
    except UsageError as error:
        shown = str(error)
    assert "SECRET" not in shown


def test_headers_are_sent(web):
    Dataset(f"{web.url}/a%20set", storage_options={"headers": {"Authorization": "Bearer x"}})
    assert {request[2]["Authorization"] for request in web.requests} == {"Bearer x"}


def test_it_pickles_and_works_in_forked_workers(folder, served):
    torch = pytest.importorskip("torch")
    _, url, options = served
    dataset = Dataset(url, np.array, storage_options=options)
    assert pickle.loads(pickle.dumps(dataset))[3][1] == 3
    with warnings.catch_warnings(action="ignore"):  # of forking with threads
        loader = torch.utils.data.DataLoader(
            dataset, None, sampler=range(30, 50), num_workers=2, multiprocessing_context="fork"
        )
        assert [label for _, label in loader] == [i % 10 for i in range(30, 50)]
    assert dataset[7][1] == 7


def test_a_child_that_exits_leaves_the_parents_connections_alone(served):
    _, url, options = served
    script = f"""
import os, sys, shardkit
dataset = shardkit.Dataset({url!r}, storage_options={options | {"max_retries": 0}!r})
dataset[0]
if not os.fork():
    sys.exit(dataset[1].label - 1)
assert os.wait()[1] == 0 and dataset[2].label == 2
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=25)
    assert (done.returncode, done.stderr) == (0, "")


def test_it_works_inside_a_running_event_loop(web):
    async def as_in_a_notebook():
        return Dataset(f"{web.url}/a%20set")[4].label

    assert asyncio.run(as_in_a_notebook()) == 4


def test_wrong_options_and_missing_extras_are_explained(folder, bucket, monkeypatch):
    url = f"{bucket.url}/a set"
    for options in "anon", {"max_retries": -1}, {"request_timeout": "soon"}:
        with pytest.raises(UsageError, match=r"storage.option"):
            Dataset(url, storage_options=options)
    with pytest.raises(ShardkitError, match=r"misspelt.*storage options"):
        Dataset(url, storage_options={**bucket.options, "misspelt": 1})
    with pytest.raises(UsageError, match="to the Dataset"):
        Reader(Dataset(folder), 4, cache_dir=os.devnull)
    with pytest.raises(UsageError, match="Use s3://"):
        Dataset("s4://bucket/set")
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ShardkitError, match=r"shardkit\[s3\]"):
        Dataset(url)


def test_the_flag_takes_pairs_and_json():
    flags = ["anon=True", "secret=123", '{"a": {"b": "c=d"}}', "max_retries=2", "url=http://x"]
    wanted = {"anon": True, "secret": "123", "a": {"b": "c=d"}, "max_retries": 2, "url": "http://x"}
    assert parse_storage_options(flags) == wanted
    with pytest.raises(UsageError) as caught:
        parse_storage_options(['{"secret": "hunter=2"'])
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize("fault", ["hang", "drip"])
def test_a_dataset_and_the_commands_time_out(served, fault):
    front, url, options = served
    dataset = Dataset(url, storage_options=options, timeout=1)
    front.fault = lambda *_: fault
    with pytest.raises(DataError, match=r"stuck for 1 s.*timeout"):
        dataset[0]
    flags = "--timeout=0.2", "--storage-options", json.dumps(options)
    for command in "info", "verify", "export":
        assert "stuck for 0.2 s" in shardkit_command(command, url, *flags).err


def test_a_readers_own_timeout_stands_above_its_datasets(web):
    dataset = Dataset(f"{web.url}/a%20set", timeout=0.4)
    web.fault = lambda _, target: time.sleep(0.6) if "shard-000001" in target else None
    with Reader(dataset, 100, crop=RandomResizedCrop(8), timeout=None) as reader:
        assert len(next(iter(reader)).indices) == 100
