"""The work that a batch gives the GPU must not grow. scripts/bench/gpu_work.py counts it."""

import importlib
from pathlib import Path

import pytest

import shardkit

BENCH = Path(__file__).parents[3] / "scripts/bench"
PICTURES = 12

# The size and recipe; then the slowest threads' symbols, all symbols, and all items.
COUNTED = {
    "resized": (256, "crop", (321, 232_000, 426_000)),
    "resized, with DeiT's recipe": (256, "deit", (321, 232_000, 610_000)),
    "originals": (0, "crop", (408, 620_000, 673_000)),
    "stored without markers": (0, "crop", (2912, 3_134_000, 683_000)),
}


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module


@pytest.mark.parametrize("name", COUNTED)
def test_a_batch_takes_one_round_and_no_more_work_than_it_did(name, bench, tmp_path, monkeypatch):
    size, recipe, counted = COUNTED[name]
    work, synthetic = bench("gpu_work"), bench("synthetic")
    photographs = [(synthetic.photograph(500, 375, seed), seed % 2) for seed in range(PICTURES)]
    with monkeypatch.context() as packing:
        if name == "stored without markers":
            packing.setattr("shardkit.imaging.native.kernel", None)
        shardkit.pack(photographs, tmp_path / "out", size=size, workers=0, progress=False)
    # A batch needs more than a third of this memory.
    options = {"gpu_bytes": 12 << 20, **(work.deit() if recipe == "deit" else work.CROP)}
    counts = work.count_work(shardkit.Dataset(tmp_path / "out"), **options)

    assert [counts[what] for what in work.OF_A_BATCH] == [PICTURES, 1, 0]
    found = [
        sum(count for key, count in counts.items() if key.endswith(what))
        for what in ("slowest", "symbols", "items")
    ]
    # If one has fallen, lower it above.
    assert found == pytest.approx(counted, rel=0.1)
