"""Hugging Face's Trainer, open_clip and timm, on two ranks, whole and resumed."""

import json
import os
from pathlib import Path

import pytest
from support.pictures import write_dataset
from training.launch import ROOT, run_to_end

from shardkit.reading.decode.transform.reach import fingerprint

TIMM_SCRIPT = os.environ.get("TIMM_TRAIN_SCRIPT")  # its train.py, which no package holds
NEEDS_SCRIPT = pytest.mark.skipif(not TIMM_SCRIPT, reason="TIMM_TRAIN_SCRIPT is not set")
TINY_CLIP = {
    "embed_dim": 8,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "layers": 1, "width": 64},
    "text_cfg": {"context_length": 8, "layers": 1, "width": 8, "heads": 1},
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    out = tmp_path_factory.mktemp("trainers")
    data = write_dataset(out / "train", [23, 17], size=(16, 16), captions=True)
    flags = {
        "transformers": (
            f"{data} --size 16 --layers 1 --per_device_train_batch_size 4 --num_train_epochs 2 "
            f"--save_steps 2 --use_cpu --ddp_backend gloo --report_to none --output_dir {out}/hf",
            f"--resume_from_checkpoint {out}/hf/checkpoint-2",
        ),
        "open_clip": (
            f"--train-data {data} --model tiny --batch-size 4 --epochs 2 --device cpu "
            f"--dist-backend gloo --precision fp32 --logs {out} --name clip",
            f"--name again --resume {out}/clip/checkpoints/epoch_1.pt",
        ),
        "timm": (
            f"{TIMM_SCRIPT} --data-dir {out} --val-split train --model test_resnet --img-size 32 "
            "--num-classes 10 -b 4 --epochs 2 --warmup-epochs 0 --aa rand-m9-mstd0.5 --reprob 0.2 "
            f"--mixup 0.2 --device cpu --output {out} --experiment timm",
            f"--experiment timm-again --resume {out}/timm/checkpoint-0.pth.tar",
        ),
    }
    commands = {}
    for name, (whole, resuming) in flags.items():
        if name != "timm" or TIMM_SCRIPT:
            commands[name] = [str(ROOT / f"scripts/examples/with_{name}.py"), *whole.split()]
            commands[f"{name} resumed"] = [*commands[name], *resuming.split()]
    (out / "commands.json").write_text(json.dumps(commands))
    (out / "tiny.json").write_text(json.dumps(TINY_CLIP))
    run_to_end(Path(__file__).with_name("trainers.py"), out)
    return [json.loads((out / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize(
    ("name", "saved_at"),
    [("transformers", 2), ("open_clip", 5), pytest.param("timm", 5, marks=NEEDS_SCRIPT)],
)
def test_each_sample_comes_once_and_a_run_resumes(ranks, name, saved_at):
    for epoch in range(2):
        batches = [batch for rank in ranks for at, batch in rank[name] if at == epoch]
        assert sorted(number for batch in batches for number in batch) == list(range(40))
    for rank in ranks:
        assert len(rank[name]) == 10 and rank[f"{name} resumed"] == rank[name][saved_at:]


def test_an_image_processor_keeps_its_workers_between_epochs():
    from transformers import ViTImageProcessor

    processor = ViTImageProcessor()
    assert fingerprint(processor) == fingerprint(processor)
