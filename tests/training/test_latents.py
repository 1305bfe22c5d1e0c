import json
import re
import runpy

import numpy as np
from support.pictures import picture
from training.launch import ROOT

import shardkit


def test_the_flow_models_loss_falls(tmp_path, monkeypatch, capsys):
    rows = ({"latent": np.full((4, 4, 4), n % 2 * 4 - 2, "f2"), "label": n % 2} for n in range(96))
    shardkit.pack(rows, tmp_path, workers=0)
    options = ["--width=8", "--epochs=5", "--batch-size=8"]
    monkeypatch.setattr("sys.argv", ["train_latents.py", str(tmp_path), *options])
    runpy.run_path(str(ROOT / "scripts/examples/train_latents.py"), run_name="__main__")
    losses = [json.loads(line)["loss"] for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 5 and losses[-1] < 2.5  # half of what a constant would give


def test_the_docs_on_arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scans = ({"image": picture(8, 8, n), "patient": n // 2} for n in range(60))
    shardkit.pack(scans, "scans", workers=0)
    np.save("embeddings.npy", np.ones((60, 5), np.float32))
    rows = [(np.zeros((4, 32, 32), np.float16), "a cat")] * 3
    names = {"rows": rows, "reports": ["clear"] * 60, "device": "cpu"}
    sections = re.split(r"^## ", (ROOT / "docs/samples.md").read_text(), flags=re.MULTILINE)
    for section in sections:
        if section.startswith(("Latents", "Fields from", "Splitting by")):
            for code in re.findall(r"^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE):
                exec(code, names)
    assert (names["latents"].shape, names["captions"]) == ((3, 4, 32, 32), [b"a cat"] * 3)
    assert names["embeddings"].shape == (60, 5) and len(names["train"]) + len(names["val"]) == 60
    assert {*names["train"].column("patient")}.isdisjoint(names["val"].column("patient"))
