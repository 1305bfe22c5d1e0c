"""The release's datasets of `keys/photos`, whose keys were made in ways that are gone.

`base-names` and `positions` came from Python, and `absolute` from a list. `chosen` had `--labels`,
and `copied` had a copy of a stored picture appended. Never make these files again.
"""

import shutil
from pathlib import Path

import pytest
from packing.support import contents, jpeg
from sources.helpers import write_files

from shardkit import Dataset, ShardkitWarning, UsageError, pack

pytestmark = pytest.mark.filterwarnings("error::shardkit.ShardkitWarning")

HERE = Path(__file__).parent / "keys"


@pytest.fixture
def photos(tmp_path):
    return shutil.copytree(HERE / "photos", tmp_path / "moved")


@pytest.fixture
def same_libraries(tmp_path):
    pack(HERE / "photos", tmp_path / "now", size=12, workers=0)
    now, then = (
        {each.image().tobytes() for each in Dataset(path)}
        for path in (tmp_path / "now", HERE / "positions")
    )
    if now != then:
        pytest.skip("these image libraries give other bytes than those that made the datasets")


def test_an_append_of_splits_to_one_piece_names_the_flag(photos, tmp_path):
    """Version 0.1 packed some split columns as one dataset."""
    dest = shutil.copytree(HERE / "base-names", tmp_path / "dest")
    rows = "path,label,split\n8.jpg,cat,train\n9.jpg,dog,test\n"
    write_files(photos, {"8.jpg": jpeg(8), "9.jpg": jpeg(9), "new.csv": rows.encode()})
    with pytest.raises(UsageError, match=r"is a single dataset.*--split-column none"):
        pack(photos / "new.csv", dest, append=True, workers=0)
    with pytest.warns(ShardkitWarning, match="have json"):  # it holds the column
        result = pack(photos / "new.csv", dest, append=True, split_column="none", workers=0)
    assert result.datasets[0].added == 2


def source_for(name, photos):
    paths = sorted(photos.glob("*/*.jpg"), key=lambda path: (path.stem not in "01", path))
    if name == "absolute":
        rows = "".join(f"{path},{path.parent.name},{n}\n" for n, path in enumerate(paths))
        return write_files(photos.parent, {"list.csv": f"path,label,n\n{rows}"}) / "list.csv"
    return [(p if name == "base-names" else p.read_bytes(), p.parent.name) for p in paths]


@pytest.mark.parametrize("fingerprints", [True, False])
@pytest.mark.parametrize("name", ["base-names", "positions", "absolute"])
def test_an_append_doubles_nothing(name, fingerprints, photos, tmp_path, same_libraries):
    old = list(Dataset(dest := shutil.copytree(HERE / name, tmp_path / "dest")))
    if not fingerprints:
        (dest / "fingerprints.bin").unlink()
    write_files(photos, {"dog/new.jpg": jpeg(1), "eel/0.jpg": jpeg(2)})
    for added in (2, 0):
        result = pack(source_for(name, photos), dest, append=True, workers=0)
        assert (result.datasets[0].added, result.samples) == (added, 6)
    assert list(Dataset(dest))[:4] == old
    write_files(photos, {"cat/1.jpg": jpeg(3)})
    if name != "positions":
        with pytest.raises(UsageError, match="its key is stored with other content"):
            pack(source_for(name, photos), dest, append=True, workers=0)


def test_positions_are_not_doubled_by_keys(photos, tmp_path, same_libraries):
    dest = shutil.copytree(HERE / "positions", tmp_path / "dest")
    pairs = source_for("positions", photos)
    samples = [{"image": a, "label": b, "key": f"k{n}"} for n, (a, b) in enumerate(pairs)]
    with pytest.warns(UserWarning, match="4 samples of the source under other names"):
        assert pack(samples, dest, append=True, workers=0).samples == 4


def test_a_table_that_chose_the_samples_is_asked_for(photos, tmp_path):
    dest = shutil.copytree(HERE / "chosen", tmp_path / "dest")
    with pytest.raises(UsageError, match=r"train\.txt.*--labels again"):
        pack(photos, dest, append=True, workers=0)
    table = write_files(tmp_path, {"train.txt": "cat/0\ndog/0\ndog/1\n"}) / "train.txt"
    assert pack(photos, dest, append=True, labels=table, workers=0).samples == 3


@pytest.mark.parametrize(
    ("name", "lost"), [("absolute", "shard-000000.tar"), ("copied", "index-1.bin")]
)
def test_repair(name, lost, photos, tmp_path, same_libraries):
    dest = shutil.copytree(HERE / name, tmp_path / "dest")
    (dest / lost).unlink()
    source = source_for(name, photos) if name == "absolute" else photos
    shutil.copy(photos / "cat/0.jpg", photos / "cat/copy.jpg")
    pack(source, dest, repair=True, workers=0)
    assert contents(dest) == contents(HERE / name)
