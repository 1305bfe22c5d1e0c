import random
import shutil
import subprocess
import sys
import time

import pytest
from support.pictures import write_dataset, write_folder
from support.servers import Front, files

from shardkit import DataError, Dataset, Reader, ShardkitWarning, UsageError, pack
from shardkit.reading.dataset import index_of
from shardkit.storage import LocalStore, cache

BLOCK = 4096


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(cache, "BLOCK_BYTES", BLOCK)


@pytest.fixture
def web(tmp_path):
    write_dataset(tmp_path / "web/a", [40, 40], size=(32, 32))
    with Front(files(tmp_path / "web")) as front:
        yield front


def read(location, **options):
    return [sample.fields for sample in Dataset(location, **options)]


def blocks(folder):
    return list(folder.glob("*/*/*/*"))


def size(folder):
    return sum(path.stat().st_size for path in blocks(folder))


def asked_for(web):
    """But for a file's first byte, whose answer tells its size and version."""
    targets = [target for _, target, headers in web.requests if headers["Range"] != "bytes=0-0"]
    names = {target.rpartition("/")[2] for target in targets}
    web.requests.clear()
    return names


def test_any_range_equals_the_files_bytes(tmp_path):
    draw = random.Random(0)
    data = draw.randbytes(10 * BLOCK + 17)
    (tmp_path / "file").write_bytes(data)
    blocks = cache.BlockCache(tmp_path / "cache", 6 * BLOCK)
    store = cache.CachedStore(LocalStore(tmp_path), blocks, b"", {"file": len(data)})
    places = [0, 1, BLOCK, 3 * BLOCK, len(data), *draw.sample(range(len(data)), 8)]
    for start, stop in [sorted(draw.choices(places, k=2)) for _ in range(300)]:
        assert store.read("file", start, stop - start) == data[start:stop]


def test_a_second_run_fetches_only_the_manifest(web, tmp_path):
    def epoch(location, seed, **options):
        with Reader(location, 8, shuffle=True, seed=seed, buffer_bytes=200_000, **options) as r:
            return [batch.images.tobytes() for batch in r]

    options = {"cache_dir": tmp_path / "cache"}
    assert epoch(f"{web.url}/a", 0, **options) == epoch(tmp_path / "web/a", 0)
    assert "shard-000001.tar" in asked_for(web)
    assert epoch(f"{web.url}/a", 1, **options) == epoch(tmp_path / "web/a", 1)
    assert asked_for(web) == {"manifest.json"}


def test_a_full_cache_keeps_serving_its_share(web, tmp_path):
    options = {"cache_dir": tmp_path / "cache", "cache_bytes": 120_000}
    read(f"{web.url}/a", **options)
    first, web.sent = web.sent, 0
    assert read(f"{web.url}/a", **options) == read(tmp_path / "web/a")
    assert 110_000 < size(tmp_path / "cache") <= 120_000
    assert web.sent <= first - 110_000
    read(f"{web.url}/a", **{**options, "cache_bytes": 50_000})
    assert 40_000 < size(tmp_path / "cache") <= 50_000


def test_a_dataset_replaced_at_its_url_is_not_confused_and_evicts_the_old(web, tmp_path):
    options = {"cache_dir": tmp_path / "cache", "cache_bytes": 300_000}
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/mine.txt").write_text("not the cache's")
    old = read(f"{web.url}/a", **options)
    write_dataset(tmp_path / "web/a", [40, 40], size=(32, 31))
    assert read(f"{web.url}/a", **options) == read(tmp_path / "web/a") != old
    assert size(tmp_path / "cache") <= 300_000
    asked_for(web)
    read(f"{web.url}/a", **options)
    assert asked_for(web) == {"manifest.json"}
    assert (tmp_path / "cache/mine.txt").exists()


def test_damaged_blocks_and_a_removed_cache_are_fetched_again(web, tmp_path):
    dataset, wanted = Dataset(f"{web.url}/a", cache_dir=tmp_path / "c"), read(tmp_path / "web/a")
    list(dataset)
    for number, path in enumerate(blocks(tmp_path / "c")):
        data = path.read_bytes()
        path.write_bytes([b"", data[:-9], bytes(len(data)), data + b"x"][number % 4])
    (tmp_path / "c/shardkit-blocks/ledger").write_text("torn")
    assert [sample.fields for sample in dataset] == wanted
    asked_for(web)
    list(dataset)
    assert not asked_for(web)
    shutil.rmtree(tmp_path / "c")
    assert [sample.fields for sample in dataset] == wanted


def through_a_reader(location, **options):
    with Reader(location, 8, **options) as reader:
        return [(b.images.tobytes(), b.keys, b.original_sizes.tolist()) for b in reader]


@pytest.mark.parametrize("use", [read, through_a_reader])
@pytest.mark.parametrize("name", [".tar", "index.bin", "original-sizes.bin"])
def test_bytes_that_were_cached_wrong_are_fetched_again(web, tmp_path, name, use):
    write_folder(tmp_path / "source", 30, (16, 16))
    folder, options = tmp_path / "web/b", {"cache_dir": tmp_path / "cache"}
    pack(tmp_path / "source", folder, workers=0, shard_size="20KB")
    store = index_of(Dataset(f"{web.url}/b", **options)).store
    web.fault = lambda _, target: "flip" if name in target else None
    for path in folder.glob(f"*{name}"):
        store.distrust(path.name)
        assert store.read(path.name, 0, path.stat().st_size) != path.read_bytes()
    web.fault = lambda *_: None
    assert use(f"{web.url}/b", **options) == use(folder)


@pytest.mark.parametrize("use", [read, through_a_reader])
@pytest.mark.parametrize("name", ["shard-000001.tar", "index.bin"])
def test_bytes_that_keep_arriving_wrong_are_an_error(web, tmp_path, name, use):
    web.fault = lambda _, target: "flip" if name in target else None
    with pytest.raises(DataError, match=name):
        use(f"{web.url}/a", cache_dir=tmp_path / "cache")


def test_a_cache_that_cannot_be_written_only_warns(web, tmp_path):
    dataset = Dataset(f"{web.url}/a", cache_dir=tmp_path / "cache")
    (tmp_path / "cache/shardkit-blocks/incoming").mkdir()
    with pytest.warns(ShardkitWarning, match="Cannot write to the cache"):
        assert len(list(dataset)) == 80
    with pytest.raises(UsageError, match="cache_dir"):
        Dataset(f"{web.url}/a", cache_dir=tmp_path / "web/a/index.bin")
    with pytest.raises(UsageError, match="cache_bytes"):
        Dataset(f"{web.url}/a", cache_dir=tmp_path, cache_bytes="1GB")


RANK = """
import sys, shardkit, shardkit.storage.cache
shardkit.storage.cache.BLOCK_BYTES = 4096
options = dict(cache_dir=sys.argv[2], cache_bytes=150_000, buffer_bytes=100_000, shuffle=True)
for epoch in range(10**9):
    for name in "ab":  # they evict each other, so there is always a write to interrupt
        with shardkit.Reader(f"{sys.argv[1]}/{name}", 8, seed=epoch, **options) as reader:
            assert sum(len(batch.indices) for batch in reader) == 80
    print(flush=True)
"""


def test_ranks_share_it_and_may_be_killed(web, tmp_path):
    write_dataset(tmp_path / "web/b", [80], size=(30, 30))
    command = [sys.executable, "-c", RANK, web.url, tmp_path / "cache"]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    try:
        for rank in ranks:
            assert rank.stdout.readline() and rank.stdout.readline()
        for rank in ranks:
            time.sleep(0.1)
            assert rank.poll() is None
            rank.kill()
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    ledger = int((tmp_path / "cache/shardkit-blocks/ledger").read_text())
    assert 0 < size(tmp_path / "cache") <= ledger <= 150_000
    for name in "ab":
        cached = read(f"{web.url}/{name}", cache_dir=tmp_path / "cache", cache_bytes=150_000)
        assert cached == read(tmp_path / "web" / name)
