"""Run under torchrun: Accelerate, then Lightning. Each rank writes down what it saw."""

import itertools
import json
import os
import sys
from pathlib import Path

import lightning
import torch
import torchmetrics
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DistributedSampler

from shardkit import IMAGENET, Reader, UsageError

sys.path.insert(0, str(Path(__file__).parents[1]))
from training import accelerated

dataset, out = map(Path, sys.argv[1:])


def reader(**options):
    return Reader(dataset, 5, normalize=IMAGENET, device="cpu", **options)


def loss_of(layer, batch):
    return torch.nn.functional.cross_entropy(layer(batch.images.mean((2, 3))), batch.labels)


def with_accelerate(resume):
    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 10)
    layer, optimizer, train = accelerator.prepare(
        layer,
        torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9),
        reader(shuffle=True, transform=lambda image: image.rotate(90 * torch.rand(()).item())),
    )
    accelerator.register_for_checkpointing(train)
    if resume:
        accelerator.load_state(out / "state")
    steps = []
    for _ in range(train.epoch, 2):
        for batch in train:
            accelerator.backward(loss_of(layer, batch))
            optimizer.step()
            optimizer.zero_grad()
            steps.append(batch.indices.tolist())
            if len(steps) == 3 and not resume:
                accelerator.save_state(out / "state")
    return {"steps": steps, "weights": next(layer.parameters()).tolist()}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = torch.nn.Linear(3, 10), []
        self.mean_index = torchmetrics.MeanMetric()

    def training_step(self, batch):
        self.steps.append(batch.indices.tolist())
        return loss_of(self.layer, batch)

    def validation_step(self, batch):
        self.mean_index.update(batch.indices)
        self.log("mean_index", self.mean_index)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def lightning_trainer(**options):
    options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, default_root_dir=out, **options
    )


def with_lightning():
    model, trainer = Model(), lightning_trainer()
    trainer.fit(model, reader(shuffle=True), reader())
    return {"steps": model.steps, "mean_index": trainer.callback_metrics["mean_index"].item()}


def warmed_up_on_rank_0():
    train = reader(sampler=DistributedSampler(range(45)))
    if torch.distributed.get_rank() == 0:
        list(itertools.islice(train, 2))
    return train


def with_a_sampler():
    whole, resumed = Model(), Model()
    saver = ModelCheckpoint(out / "sampled", "{step}", save_top_k=-1, every_n_train_steps=4)
    lightning_trainer(limit_train_batches=3, callbacks=[saver]).fit(whole, warmed_up_on_rank_0())
    lightning_trainer(limit_train_batches=3, enable_checkpointing=False).fit(
        resumed, reader(sampler=DistributedSampler(range(45))), ckpt_path=saver.best_model_path
    )
    found = {"steps": whole.steps, "resumed": resumed.steps}
    try:
        for _ in warmed_up_on_rank_0():  # with no set_epoch
            torch.distributed.barrier()
    except UsageError as error:
        found["error"] = str(error)
    return found


seen = {
    "accelerate": with_accelerate(resume=False),
    "resumed": with_accelerate(resume=True),
    "recipes": accelerated.all_recipes(dataset),
    "lightning": with_lightning(),
    "sampler": with_a_sampler(),
}
(out / f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
torch.distributed.destroy_process_group()
