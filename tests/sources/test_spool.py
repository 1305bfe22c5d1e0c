"""Long captions wait on disk, and arrive as they were written."""

import pickle
import tempfile

import pytest
from sources.helpers import jpeg, memory_under, read, tar_bytes, write_files

from shardkit.errors import ShardkitError
from shardkit.sources import files, open_source, spool, tables, text
from shardkit.sources.base import SourceOptions, digest, digest_many

COUNT = 800  # 16 MB of captions


def caption(number):
    return f"picture {number} of{' a small red square' * 1050}".encode()


@pytest.fixture(autouse=True)
def small_budgets(monkeypatch):
    monkeypatch.setattr(spool, "_IN_MEMORY", 1 << 16)
    monkeypatch.setattr(files, "_LOOK_AHEAD", 1 << 18)
    monkeypatch.setattr(text, "_STEP", 1 << 16)
    monkeypatch.setattr(tables, "_HEAD_ROWS", 10)


def write_source(root, case, count):
    pictures = {f"{number}.jpg": jpeg() for number in range(count)}
    if case in ("after", "before"):
        captions = {f"{number}.txt": caption(number) for number in range(count)}
        members = pictures | captions if case == "after" else captions | pictures
        write_files(root, {"a.tar.gz": tar_bytes(members, "w:gz")})
        return root / "a.tar.gz", SourceOptions(kind="archive")
    rows = b"".join(b"%d.jpg,%s\n" % (number, caption(number)) for number in range(count))
    table = root / ("metadata.csv" if case == "metadata" else "list.csv")
    write_files(root, pictures | {table.name: b"file_name,caption\n" + rows})
    options = SourceOptions(labels=str(table) if case == "labels" else None)
    return table if case == "list" else root, options


@pytest.mark.parametrize("case", ["list", "labels", "metadata", "after", "before"])
@pytest.mark.lengthy
def test_captions_do_not_pile_up(tmp_path, case):
    def count_right(source, options):
        parts = open_source(str(source), options).splits[""].parts
        items = (entry for part in parts for entry in part.read() if entry.name.endswith(".jpg"))
        return sum(item.fields == {"txt": caption(int(item.name[:-4]))} for item in items)

    assert count_right(*write_source(tmp_path / "few", case, 2)) == 2  # loads the libraries
    source = write_source(tmp_path / "many", case, COUNT)
    with memory_under(8 << 20):
        assert count_right(*source) == COUNT


def test_a_worker_is_sent_the_captions_of_its_part(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PART_BYTES", 100_000)
    source, options = write_source(tmp_path, "list", 20)
    sent = [pickle.dumps(part) for part in open_source(str(source), options).splits[""].parts]
    assert max(map(len, sent)) < 130_000
    found = {item.number: item.fields["txt"] for part in sent for item in pickle.loads(part).read()}
    assert found == {number: caption(number) for number in range(20)}


def test_a_stream_with_many_captions_is_read_by_the_driver(tmp_path, monkeypatch):
    write_source(tmp_path, "labels", 5)
    write_files(tmp_path, {"a.tgz": tar_bytes({f"{n}.jpg": jpeg() for n in range(5)}, "w:gz")})
    options = SourceOptions(labels=str(tmp_path / "list.csv"))
    for most, portable in [(200_000, True), (50_000, False)]:
        monkeypatch.setattr(files, "_MOST_SENT", most)
        (part,) = open_source(str(tmp_path / "a.tgz"), options).splits[""].parts
        assert part.portable == portable


def test_long_and_short_captions_of_one_image_are_joined_in_order(tmp_path):
    captions = [b"an owl", caption(1), b"a bird", caption(2)]
    table = b"file_name,caption\n" + b"".join(b"a.jpg,%s\n" % each for each in captions)
    write_files(tmp_path, {"a.jpg": jpeg(), "metadata.csv": table})
    assert read(tmp_path).items[0].fields == {"txt": b"\n".join(captions)}


def test_a_fingerprint_does_not_depend_on_where_fields_are_kept():
    rows = [{"txt": "é'".encode() * (number % 200), "json": b"{}"} for number in range(5000)]
    assert digest_many(map(spool.Spool().keep, rows)) == digest([rows[:4096], rows[4096:]])


def test_no_temporary_folder(tmp_path, monkeypatch):
    source, _ = write_source(tmp_path, "list", 5)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(ShardkitError, match=r"temporary file: No such file.*TMPDIR"):
        read(source)
