import dataclasses
import errno
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.in_process import shardkit_command as run
from support.pictures import encode, picture, write_dataset, write_folder

from shardkit import DataError, Dataset
from shardkit.format.manifest import Manifest, Shard
from shardkit.format.record import RECORD, Codec
from shardkit.format.shard import ShardIndexBuilder, StoredImage, write_index
from shardkit.inspection.verify import verify
from shardkit.reading.dataset import index_of
from shardkit.storage import LocalStore, stream
from shardkit.storage.store import Unavailable


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 5000)  # so that samples straddle them


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data", [5, 7, 4], captions=True)


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 0x10
    path.write_bytes(content)


def offset_of(data, sample):
    return int(index_of(Dataset(data)).records(sample, sample + 1)["offset"][0])


def damage(result):
    return {file["name"]: [each["index"] for each in file["samples"]] for file in result["damaged"]}


def write_with_gaps(folder, images, gap=b"gap" * 4000):
    """Samples with other bytes around them, as in a tar that was made elsewhere."""
    builder, content = ShardIndexBuilder(), gap
    for number, image in enumerate(images):
        builder.add(f"{number}.img", 0, len(content), image.data, 0, image)
        content += image.data + gap
    (folder / "other.tar").write_bytes(content)
    shard = Shard("other.tar", len(images), len(content), zlib.crc32(gap * (len(images) + 1)))
    with open(folder / "index.bin", "wb") as file:
        summary = write_index(file, [shard], [builder.finish()])
    (folder / "manifest.json").write_bytes(Manifest([shard], summary, [], [], True, 0, {}).encode())


def stored(format, codec):
    return StoredImage(encode(picture(64, 48), format), "img", 64, 48, codec)


def test_a_sound_dataset_passes_with_progress_on_stderr(data):
    done = run("verify", data, "--decode")
    assert done.code == 0
    assert "is sound: 16 samples in 3 shards" in done.out and "every image decodes" in done.out
    assert "100%" in done.err
    assert run("verify", data, "--quiet").err == ""


def test_every_damaged_sample_is_named(data):
    for shard, sample in ((0, 1), (0, 4), (2, 12)):
        flip(data / f"shard-00000{shard}.tar", offset_of(data, sample) + 600)
    done = run("verify", data)
    assert done.code == 1
    assert "shard-000002.tar: sample 12 (class2/12.jpg): its checksum" in done.out
    result = run("verify", data, "--json")
    assert (result.code, result.json["ok"]) == (1, False)
    assert damage(result.json) == {"shard-000000.tar": [1, 4], "shard-000002.tar": [12]}


def test_any_flipped_byte_is_found_in_its_file(data):
    @settings(max_examples=80)
    @given(st.sampled_from(sorted(data.iterdir())), st.randoms(use_true_random=False))
    def check(path, random):
        at = random.randrange(path.stat().st_size)
        flip(path, at)
        result = verify(LocalStore(data))
        flip(path, at)
        assert [file.name for file in result.damaged] == [path.name]

    check()


def test_missing_cut_and_grown_shards(data):
    cut = offset_of(data, 10) + 10
    (data / "shard-000000.tar").unlink()
    with open(data / "shard-000001.tar", "r+b") as file:
        file.truncate(cut)
    with open(data / "shard-000002.tar", "ab") as file:
        file.write(b"\0")
    result = run("verify", data, "--json").json
    assert list(damage(result).values()) == [[0, 1, 2, 3, 4], [10, 11], []]
    assert result["damaged"][0]["causes"] == ["it is missing"]
    assert result["damaged"][0]["samples"][3]["key"] == "class3/3.jpg"


def test_a_damaged_entry_costs_only_its_own_sample(data):
    flip(data / "shard-000001.tar", offset_of(data, 8) + 600)
    flip(data / "index.bin", 6 * RECORD.itemsize)
    result = run("verify", data, "--json").json
    assert damage(result) == {"index.bin": [], "shard-000001.tar": [8]}
    assert result["unchecked"] == 1
    assert "sample 6 in shard-000001.tar" in result["damaged"][0]["causes"][1]


@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_text("x")])
def test_without_an_index_sizes_are_still_checked(data, spoil):
    spoil(data / "index.bin")
    (data / "shard-000001.tar").unlink()
    result = run("verify", data, "--json").json
    assert list(damage(result)) == ["index.bin", "shard-000001.tar"]
    assert result["unchecked"] == 16


def test_a_damaged_manifest_is_damage_and_no_dataset_is_an_error(data):
    (data / "manifest.json").write_text("{")
    assert damage(run("verify", data, "--json").json) == {"manifest.json": []}
    done = run("verify", data / "nowhere")
    assert (done.code, done.out) == (1, "") and "not a packed dataset" in done.err


def test_gaps_between_samples_are_checked(tmp_path):
    write_with_gaps(tmp_path, [stored("JPEG", Codec.JPEG)] * 3)
    assert run("verify", tmp_path).code == 0
    flip(tmp_path / "other.tar", offset_of(tmp_path, 1) - 1)
    done = run("verify", tmp_path)
    assert done.code == 1 and "other.tar: bytes outside its samples" in done.out
    assert "--repair" not in done.out


def test_decode_finds_what_was_stored_broken(tmp_path):
    good = [stored("JPEG", Codec.JPEG), stored("PNG", Codec.PNG), stored("WEBP", Codec.OTHER)]
    cut = [dataclasses.replace(each, data=each.data[: len(each.data) // 2]) for each in good]
    write_with_gaps(tmp_path, good + cut + good)
    assert run("verify", tmp_path).code == 0
    done = run("verify", tmp_path, "--decode", "--json")
    assert done.code == 1 and damage(done.json) == {"other.tar": [3, 4, 5]}


def failing(data, error):
    class Failing(LocalStore):
        def stream_into(self, name, offset, out, *, keep_cached):
            if (name, offset) == ("shard-000001.tar", 0):
                raise error
            super().stream_into(name, offset, out, keep_cached=keep_cached)

    return Failing(data)


def test_a_bad_sector_does_not_end_the_pass(data):
    flip(data / "shard-000002.tar", 0)
    bad, later = verify(failing(data, OSError(errno.EIO, "Input/output error"))).damaged
    assert bad.samples[0].index == 5 and "Input/output error" in bad.samples[0].cause
    assert len(bad.samples) < 7 and later.samples[0].index == 12


def test_a_server_that_is_down_is_not_called_damage(data):
    with pytest.raises(DataError, match=r"Cannot verify .* no answer"):
        verify(failing(data, Unavailable("no answer")))


def test_each_shard_is_read_once_and_in_order(data):
    reads = []

    class Watched(LocalStore):
        def stream_into(self, name, offset, out, *, keep_cached):
            reads.append((name, offset, len(out)))
            super().stream_into(name, offset, out, keep_cached=keep_cached)

    assert verify(Watched(data), decode=True).ok
    assert reads == sorted(reads)
    files = [*data.glob("*.tar"), data / "index.bin"]
    assert sum(size for *_, size in reads) == sum(file.stat().st_size for file in files)


def test_verify_then_repair_then_verify(tmp_path):
    write_folder(tmp_path / "source" / "train", 30)
    write_folder(tmp_path / "source" / "val", 3)
    pack = "pack", tmp_path / "source", tmp_path / "out", "--shard-size=40KB", "--workers=0"
    assert run(*pack).code == 0
    train = tmp_path / "out" / "train"
    before = {path.name: path.read_bytes() for path in train.iterdir()}
    flip(train / "shard-000000.tar", 700)
    flip(train / "index.bin", 20 * RECORD.itemsize)
    (train / "shard-000001.tar").unlink()
    done = run("verify", train)
    assert done.code == 1 and f"shardkit pack SOURCE {tmp_path / 'out'} --repair" in done.out
    assert run(*pack, "--repair").code == 0
    assert run("verify", train, "--decode").code == 0
    assert {path.name: path.read_bytes() for path in train.iterdir()} == before


def test_a_folder_of_splits_is_taken_split_by_split(tmp_path):
    for split in "train", "val", "test":
        write_dataset(tmp_path / split, [3])
    assert run("verify", tmp_path).out.count("is sound") == 3
    assert list(run("info", tmp_path, "--json").json["splits"]) == ["train", "val", "test"]
    assert str(tmp_path / "val") in run("info", tmp_path).out
    flip(tmp_path / "train/shard-000000.tar", 600)
    (tmp_path / "val/manifest.json").unlink()
    result = run("verify", tmp_path, "--json")
    sound = {name: each["ok"] for name, each in result.json["splits"].items()}
    assert (result.code, sound) == (1, {"train": False, "val": False, "test": True})
