"""`info`, `verify` and `export`, on a dataset with masks and boxes."""

import tarfile

import numpy as np
import pytest
from PIL import Image
from support.in_process import shardkit_command as run

from shardkit import pack
from shardkit.format.annotations import BOXES, MASK, encode_boxes, encode_mask
from shardkit.packing import resize

SPOT = np.zeros((256, 256), np.uint8)
SPOT[150:200, 20:60] = 3
SAMPLE = {"image": SPOT * 0, "mask": SPOT, "boxes": [[100, 40, 200, 120]], "box_labels": ["owl"]}


def test_info_names_them_and_draws_them_in_their_places(tmp_path):
    pack([SAMPLE], tmp_path / "out")
    done = run("info", tmp_path / "out", "--preview", tmp_path / "sheet.png")
    assert "Masks" in done.out and "of 1 class: 0 owl" in done.out
    drawn = np.asarray(Image.open(tmp_path / "sheet.png"))[8:264, 8:264].any(axis=2)
    expected = SPOT > 0
    expected[40:120, 100:200] = True
    expected[42:118, 102:198] = False
    assert np.array_equal(drawn[41:], expected[41:]) and drawn[30:40, 100:110].any()


def test_a_caption_is_drawn_beside_a_label(tmp_path):
    def sheet(name, caption):
        pack([{"image": SPOT, "label": 1, "caption": caption}], tmp_path / name)
        run("info", tmp_path / name, "--preview", tmp_path / f"{name}.png")
        return np.asarray(Image.open(tmp_path / f"{name}.png"))

    assert len(sheet("long", "word " * 500)) == len(sheet("short", "word")) + 32


@pytest.mark.parametrize(
    ("member", "data", "cause"),
    [
        (MASK, encode_mask(SPOT[:9]), "its mask has the shape"),
        (MASK, encode_mask(SPOT)[:60], "its mask is cut short"),
        (BOXES, encode_boxes([[0, 0, 9, 300]], [0]), "outside its image"),
        (BOXES, encode_boxes([[0, 0, 9, 9]], [1]), "no class's"),
    ],
)
def test_verify_decodes_them(tmp_path, monkeypatch, member, data, cause):
    pack([SAMPLE], tmp_path / "sound")
    assert run("verify", tmp_path / "sound", "--decode").code == 0
    real = resize.annotate
    monkeypatch.setattr(resize, "annotate", lambda *given: real(*given) | {member: data})
    pack([SAMPLE], tmp_path / "out")
    done = run("verify", tmp_path / "out", "--decode")
    assert done.code == 1 and cause in done.out


def test_dalis_index_lists_them(tmp_path):
    pack([SAMPLE], tmp_path)
    assert run("export", tmp_path).code == 0
    with tarfile.open(tmp_path / "shard-000000.tar") as shard:
        words = [f"{m.name[11:]} {m.offset_data} {m.size} {m.name}" for m in shard]
    assert (tmp_path / "shard-000000.idx").read_text().splitlines()[1] == " ".join(words)
    assert len(words) == 3
