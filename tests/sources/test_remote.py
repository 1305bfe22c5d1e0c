"""A source on a server gives the bytes that it gives from a disk."""

import io
import subprocess
import sys

import pytest
from packing.support import contents
from sources.formats import record, tfrecord
from sources.helpers import images, jpeg, tar_bytes, write_files, zip_bytes
from support import servers

from shardkit import Dataset, ShardkitError, pack
from shardkit.storage.remote import retries

pytestmark = pytest.mark.lengthy

PHOTOS = images("cat/1.jpg", "cat/é #2.jpg", "dog/1.jpg", "dog/deep/2.jpg")
PHOTOS |= {"cat/1.txt": b"a cat", "dog/empty.jpg": b"", "dog/.hidden.jpg": b"x"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [{"bytes": jpeg(0), "path": "0.jpg"}, {"bytes": None, "path": "cat/1.jpg"}]
    pq.write_table(pa.table({"image": rows, "label": [1, 0]}), table := io.BytesIO())
    padded = {name: data + bytes(100_000 * bool(data)) for name, data in PHOTOS.items()}
    files = {f"photos/{name}": data for name, data in PHOTOS.items()}
    files |= {
        "a b.zip": zip_bytes(padded, 0),
        "a.tar": tar_bytes(padded),
        "a.tar.gz": tar_bytes(PHOTOS, "w:gz"),
        "captioned/a.jpg": jpeg(0),
        "captioned/metadata.csv": "file_name,text\na.jpg,an owl\n",
        "tars/cat.tar": tar_bytes(images("1.jpg", "2.jpg")),
        "tars/dog.tar": tar_bytes(images("3.jpg")),
        "scenes/images/a.jpg": jpeg(0),
        "scenes/masks/a.pgm": b"P5 16 12 255\n" + bytes(16 * 12),
        "scenes/labels/a.txt": "0 0.5 0.5 0.5 0.5",
        "scenes/data.yaml": "names: [owl]",
        "a.rec": record(jpeg(), 1),
        "table/a.parquet": table.getvalue(),
        "table/cat/1.jpg": jpeg(1),
        "tfds/label.labels.txt": "owl\ncat",
        "tfds/a-train.tfrecord-00000-of-00001": tfrecord(
            *({"image": jpeg(n), "label": n % 2} for n in range(3))
        ),
    }
    for n in range(2):
        files[f"wds/s-00{n}.tar"] = tar_bytes({f"{n}.jpg": jpeg(n), f"{n}.cls": b"%d" % n})
    root = write_files(tmp_path_factory.mktemp("remote"), files)
    pack(root / "photos", root / "packed", workers=0)
    return root


@pytest.fixture(scope="module")
def buckets(root):
    with servers.s3_server() as s3, servers.gcs_server() as gcs:
        made = {"s3": s3(), "gs": gcs()}
        for bucket in made.values():
            for path in filter(lambda path: path.is_file(), root.rglob("*")):
                bucket.fs.pipe_file(f"{bucket.name}/{path.relative_to(root)}", path.read_bytes())
        yield made


@pytest.fixture
def web(root, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)
    with servers.Front(servers.files(root)) as front:
        yield front


def assert_packs_alike(path, url, tmp_path, options=None):
    pack(path, tmp_path / "local", workers=0)
    pack(url, tmp_path / "remote", workers=0, storage_options=options)
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")


FILES = ["a b.zip", "a.tar", "a.tar.gz", "wds/s-{000..001}.tar", "table/a.parquet"]
FILES += ["packed/shard-000000.tar", "tfds/a-train.tfrecord-00000-of-00001"]


@pytest.mark.parametrize(
    ("service", "name"),
    [
        *(("s3", name) for name in [*FILES, "photos", "wds", "packed", "tfds", "photos/**/1.jpg"]),
        *(("s3", name) for name in ["captioned", "tars"]),
        *(("gs", name) for name in ["photos", "a b.zip", "w*/s-*.tar", "table/a.parquet"]),
    ],
)
def test_a_bucket(root, buckets, tmp_path, service, name):
    bucket = buckets[service]
    assert_packs_alike(root / name, f"{bucket.url}/{name}", tmp_path, bucket.options)


@pytest.mark.parametrize("name", FILES)
def test_a_web_server_that_sometimes_fails(root, web, tmp_path, name):
    web.fault = servers.now_and_then(503)
    url = f"{web.url}/{name.replace(' ', '%20')}?token=hush"
    assert_packs_alike(root / name, url, tmp_path)
    assert all(target.endswith("?token=hush") for _, target, _ in web.requests)


@pytest.mark.parametrize("name", ["a.tar", "table/a.parquet", "a b.zip"])
def test_an_outage_at_any_point_skips_nothing(root, web, tmp_path, name):
    url, options = f"{web.url}/{name}?token=hush", {"max_retries": 0}
    assert_packs_alike(root / name, url, tmp_path)
    for sound in range(len(web.requests) - 1):  # the last only asks whether the file has changed
        web.fault = servers.in_turn(*[None] * sound, 503)
        with pytest.raises(ShardkitError, match="Cannot read") as caught:
            pack(url, tmp_path / "again", workers=0, storage_options=options)
        assert "hush" not in str(caught.value)
    web.fault = servers.in_turn()
    pack(url, tmp_path / "again", workers=0)
    assert contents(tmp_path / "again") == contents(tmp_path / "local")


def test_an_archive_that_is_replaced_meanwhile_stops_the_pack(tmp_path):
    served = write_files(tmp_path / "served", {"a.tar": tar_bytes(PHOTOS)})
    with servers.Front(servers.files(served)) as web:
        pack(f"{web.url}/a.tar", tmp_path / "first", workers=0)
        last = 2 * len(web.requests) - 1

        def replace_before_the_last_read(*_):
            if len(web.requests) == last:
                write_files(served, {"a.tar": tar_bytes({"a.txt": bytes(20_000)} | PHOTOS)})

        web.fault = replace_before_the_last_read
        with pytest.raises(ShardkitError, match="changed while the pack ran"):
            pack(f"{web.url}/a.tar", tmp_path / "out", workers=0)


@pytest.mark.parametrize(
    ("name", "message"),
    [("photos", "cannot be listed"), ("*.tar", "cannot be listed"), ("a.rec", "on a disk")],
)
def test_unusable_urls_keep_their_secrets(web, tmp_path, name, message):
    url = web.url.replace("//", "//me:hush@") + f"/{name}?token=hush"
    with pytest.raises(ShardkitError, match=message) as caught:
        pack(url, tmp_path / "out")
    assert "hush" not in str(caught.value)


def test_source_and_dest_in_one_bucket(buckets, web):
    bucket = buckets["s3"]
    options = {"storage_options": bucket.options, "workers": 0}
    for name, data in images("cat/1.jpg", "dog/1.jpg").items():
        bucket.fs.pipe_file(f"{bucket.name}/both/{name}", data)
    source, dest = f"{bucket.url}/both", f"{bucket.url}/both/new/out"
    statuses = [pack(source, dest, **options).datasets[0].status for _ in range(2)]
    assert statuses == ["packed", "already packed"]
    assert Dataset(dest, storage_options=bucket.options).classes == ["cat", "dog"]
    with pytest.raises(ShardkitError, match="lies in the destination"):
        pack(dest, dest, overwrite=True, **options)
    with pytest.raises(ShardkitError, match="no file or folder"):
        pack(f"{bucket.url}/absent", f"{bucket.url}/out", **options)
    assert pack(f"{web.url}/a.tar", f"{bucket.url}/from-web", **options).samples == 4


@pytest.mark.ray
def test_ray_workers_read_the_bucket(root, buckets, tmp_path):
    bucket = buckets["s3"]
    code = f"""
import shardkit
options = dict(workers=1, storage_options={bucket.options!r})
print(shardkit.pack("{bucket.url}/photos", "remote", **options).workers)
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, timeout=200)
    assert output.split() == [b"1"]
    assert contents(tmp_path / "remote") == contents(root / "packed")


def test_masks_and_boxes_inside_a_bucket(root, buckets, tmp_path):
    bucket, options = buckets["s3"], {"masks": "masks", "boxes": "labels", "workers": 0}
    pack(root / "scenes", tmp_path / "local", **options)
    pack(f"{bucket.url}/scenes", tmp_path / "remote", storage_options=bucket.options, **options)
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    dataset = Dataset(tmp_path / "remote")
    assert (len(dataset), dataset.box_classes) == (1, ["owl"])
    assert set(dataset[0].fields) == {"jpg", "mask.png", "boxes.json"}
