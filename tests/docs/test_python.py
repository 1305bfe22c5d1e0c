"""docs/python.md, run as it stands."""

import re
from pathlib import Path

import numpy as np
from PIL import Image
from support.pictures import encode, picture

from shardkit import Dataset, pack

PAGE = Path(__file__).parents[2] / "docs/python.md"


def test_the_examples_do_what_the_page_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    records = [(f"{i}.jpg", ["cat", "dog"][i % 2], f"photo {i}") for i in range(12)]
    for i, (path, _, _) in enumerate(records):
        Path(path).write_bytes(encode(picture(40, 40, i)))
    pack([(path, name) for path, name, _ in records], "packed/train")
    steps = []
    names = {"batch_size": 4, "epochs": 2, "device": None, "records": records}
    names["train_step"] = lambda images, labels: steps.append((images.shape, images.dtype))

    for code in re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE):
        exec(code, names)

    assert steps == [((4, 3, 224, 224), np.float32)] * (2 * 3 + 5)
    with names["train"] as train:
        assert (train.epoch, len(list(train))) == (3, 1)
    with Image.open("batch.png") as sheet:
        assert sheet.width > 224
    assert capsys.readouterr().out.endswith("(40, 40, 3)\n")
    captions = {sample.key: sample.fields["txt"].decode() for sample in Dataset("captioned")}
    assert captions == {path: text for path, _, text in records}
    assert set(Dataset("first-ten").keys) == set(names["dataset"].keys[:10])
