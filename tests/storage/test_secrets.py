"""Secrets reach the processes that need them, and no pickle or message."""

import copy
import multiprocessing
import operator
import os
import pickle
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import pytest
import yaml
from packing.offline import confined, offline
from support.in_process import shardkit_command
from support.pictures import write_dataset, write_folder
from support.servers import Front, files, forward, s3_server

from shardkit import DataError, Dataset, Reader, ShardkitError
from shardkit.storage import access, open_store
from shardkit.storage.access import sending_secrets

SECRET = "S3CRET"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("web") / "set", [8, 8])


@pytest.fixture
def guarded(folder):
    """A server that wants the secret, in the query or in a header."""
    serve = files(folder.parent)

    def backend(method, target, headers, body):
        known = SECRET in target + headers.get("Authorization", "")
        return serve(method, target, headers, body) if known else (404, {}, b"")

    with Front(backend) as front:
        yield front


def loaded_later(value):
    pickled = pickle.dumps(value)
    access._BY_TICKET.clear()
    return pickle.loads(pickled)


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("s3://b/x", {"key": SECRET, "secret": SECRET, "token": SECRET}),
        ("s3://b/x", {"client_kwargs": {"aws_secret_access_key": SECRET}}),
        ("s3://b/x", {"s3_additional_kwargs": {"SSECustomerKey": SECRET.encode()}}),
        ("s3://b/x", {"config_kwargs": {"proxies": {"http": f"me:{SECRET}@127.0.0.1:9"}}}),
        ("s3://b/x", {"endpoint_url": f"http://me:{SECRET}@127.0.0.1:9"}),
        ("gs://b/x", {"token": {"private_key": SECRET}}),
        ("gs://b/x", {"token": f"ya29.{SECRET}"}),
        ("http://127.0.0.1:9/x", {"client_kwargs": {"headers": [("X-Key", SECRET)]}}),
        ("http://127.0.0.1:9/x", {"cookies": {"mode": SECRET}, "params": {"host": SECRET}}),
        (f"http://me:{SECRET}@127.0.0.1:9/x?sig={SECRET}", {}),
        (f"memory://me:{SECRET}@host/x", {"connection_string": SECRET}),
    ],
)
def test_no_pickler_sees_them_and_copies_keep_them(url, options):
    store = open_store(url, options).child("train")
    for dumps in pickle.dumps, cloudpickle.dumps, lambda value: yaml.dump(value).encode():
        assert SECRET.encode() not in dumps(store)
    with sending_secrets():
        sent = pickle.dumps(store)
    access._BY_TICKET.clear()
    for each in pickle.loads(sent), copy.deepcopy(store), pickle.loads(pickle.dumps(store)):
        assert (each.url, each._access.options) == (store.url, options)


def test_a_spawned_process_gets_them_and_a_later_one_names_the_cause(guarded):
    signed = Dataset(f"{guarded.url}/set?sig={SECRET}")
    options = {"headers": {"Authorization": f"Bearer {SECRET}"}}
    with Reader(f"{guarded.url}/set", 4, storage_options=options) as reader:
        batch = next(iter(reader))
        assert SECRET.encode() not in pickle.dumps([signed, signed[0], signed.keys, reader, batch])
    with pickle.loads(pickle.dumps(reader)) as copied:
        copied.dataset = f"{guarded.url}/set"  # with the options that the first was given
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for dataset in signed, reader.dataset:
            assert pool.submit(operator.getitem, dataset, 3).result() == signed[3]
    for dataset, lacking in (signed, "the URL's query"), (reader.dataset, "headers"):
        with pytest.raises(DataError, match=rf"comes from a pickle.*\({lacking}\)"):
            loaded_later(loaded_later(dataset))[3]


def test_a_later_pickle_keeps_its_endpoint_and_takes_the_environments_keys(folder, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "from-the-environment")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "other")
    with s3_server() as make, Front(forward((bucket := make()).port)) as front:
        dataset = Dataset(bucket.upload(folder, "set"), storage_options=bucket.through(front))
        assert loaded_later(dataset)[3] == Dataset(folder)[3]
        assert "from-the-environment" in front.requests[-1][2]["Authorization"]


def test_a_pickle_that_lacks_an_unknown_option_connects_nowhere(guarded):
    store = open_store(f"{guarded.url}/set", {"gateway": "might be an address"})
    with pytest.raises(OSError, match=r"comes from a pickle.*\(gateway\)"):
        loaded_later(store).size("index.bin")
    assert not guarded.requests


def test_a_librarys_message_does_not_quote_an_option(guarded):
    with pytest.raises(ShardkitError, match=r"proxy|URL") as caught:
        Dataset(f"{guarded.url}/set", storage_options={"proxy": f"me:{SECRET}@127.0.0.1:x"})
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("flag", ["--classes", "--labels", "--masks", "--boxes", "--config", None])
def test_a_url_in_place_of_a_file_is_named_without_them(guarded, tmp_path, flag):
    url = f"{guarded.url.replace('//', f'//me:{SECRET}@')}/a.jpg?sig={SECRET}"
    write_folder(tmp_path / "source", 3, (16, 16))
    if flag:
        shown = shardkit_command("pack", tmp_path / "source", tmp_path / "out", flag, url).err
    else:
        rows = ["path", *map(str, (tmp_path / "source").rglob("*.jpg")), url]
        (tmp_path / "list.csv").write_text("\n".join(rows))
        flags = "--workers=0", "--max-errors=1"
        shown = shardkit_command("pack", tmp_path / "list.csv", tmp_path / "out", *flags).err
        shown += (tmp_path / "out/skipped.jsonl").read_text()
    assert "a.jpg" in shown and SECRET not in shown


def test_nor_does_a_mistyped_command_or_config(tmp_path):
    (config := tmp_path / "pack.yaml").write_text(f"size: 64\nsecret: '{SECRET}\n")
    shown = shardkit_command("pack", "in", "out", "--config", config).err
    assert "is not YAML" in shown and SECRET not in shown
    shown = shardkit_command("info", "set", "--storage-options", "key=me", f"secret={SECRET}").err
    assert "1 extra argument" in shown and SECRET not in shown


RAY_JOB = """
import pathlib, pickle, sys, ray, shardkit, torch
from support.servers import Front, files

serve = files(pathlib.Path(sys.argv[1]))
front = Front(lambda *asked: serve(*asked) if "S3CRET" in asked[1] else (403, {}, b""))
given, captured = (shardkit.Dataset(f"{front.url}/set?S3CRET{n}") for n in range(2))
ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)

@ray.remote
def task(dataset):
    forked = torch.utils.data.DataLoader(dataset, 1, num_workers=1, collate_fn=list)
    return next(iter(forked))[0], captured[0]

assert ray.get(task.remote(given)) == (given[0], given[0])
assert b"S3CRET" not in ray.cloudpickle.dumps(given) + pickle.dumps(given)
"""


@pytest.mark.ray
def test_a_ray_task_of_the_callers_gets_them_by_a_pickle_that_has_none(folder, tmp_path):
    with tempfile.TemporaryDirectory() as short:  # for Ray's sockets
        paths = {"PYTHONPATH": os.pathsep.join(sys.path), "RAY_TMPDIR": short}
        command = offline([sys.executable, "-c", RAY_JOB, folder.parent])
        subprocess.run(
            command, env=os.environ | confined(tmp_path) | paths, check=True, timeout=180
        )
