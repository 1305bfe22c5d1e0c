import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from shardkit import IMAGENET, Reader

pytestmark = pytest.mark.filterwarnings("ignore", "error::shardkit.ShardkitWarning")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(3, 10)
        self.trained, self.validated = [], []

    def training_step(self, batch):
        images, labels = batch
        self.trained.append((self.current_epoch, batch.indices.tolist()))
        return torch.nn.functional.cross_entropy(self.layer(images.mean((2, 3))), labels)

    def validation_step(self, batch):
        self.validated += batch.indices.tolist()
        self.log("mean_label", batch.labels.double().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = {"enable_checkpointing": "callbacks" in options}
    return lightning.Trainer(accelerator="cpu", max_epochs=3, **quiet, **saving, **options)


def fit(dataset, checkpoint=None, validate=True, device="cpu", **options):
    model, common = Model(), {"normalize": IMAGENET, "device": device}
    with Reader(dataset, 10, shuffle=True, **common) as train, Reader(dataset, 10, **common) as val:
        trainer(**options).fit(model, train, val if validate else None, ckpt_path=checkpoint)
    return model


def plain_loop(dataset, steps=None):
    with Reader(dataset, 10, shuffle=True) as reader:
        return [(epoch, b.indices.tolist()) for epoch in range(3) for b in list(reader)[:steps]]


@pytest.mark.parametrize(
    "options", [{}, {"device": None}, {"precision": "bf16-true"}, {"val_check_interval": 3}]
)
def test_fit_sees_what_a_plain_loop_sees(numbered, options):
    model = fit(numbered, **options)
    assert model.trained == plain_loop(numbered)
    assert model.validated == [*range(20), *[*range(45)] * 3]  # a sanity check comes first


def test_validate_weighs_every_sample_once(numbered):
    with Reader(numbered, 10, device="cpu") as val:
        (result,) = trainer().validate(Model(), val, verbose=False)
    assert result["mean_label"] == pytest.approx(sum(i % 10 for i in range(45)) / 45)


def test_limited_epochs_see_new_samples(numbered):
    model = fit(numbered, limit_train_batches=2, limit_val_batches=2)
    assert model.trained == plain_loop(numbered, 2)
    assert len({frozenset(indices) for _, indices in model.trained}) == 6
    assert model.validated == [*range(20)] * 4


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize(
    "validate, when",
    [
        (False, {}),
        (False, {"every_n_train_steps": 1}),
        (True, {"every_n_train_steps": 1}),
        (True, {"save_on_train_epoch_end": True}),
        (True, {"save_on_train_epoch_end": False}),
    ],
    ids=str,
)
def test_every_checkpoint_resumes_identically(numbered, tmp_path, when, validate, limit):
    options = {"validate": validate, "limit_train_batches": limit}
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    whole = fit(numbered, callbacks=[saver], **options)
    checkpoints = {int(path.stem.removeprefix("step=")): path for path in tmp_path.glob("*.ckpt")}
    assert len(checkpoints) >= 3
    for step, checkpoint in sorted(checkpoints.items())[:6]:
        resumed = fit(numbered, checkpoint, **options)
        assert resumed.trained == whole.trained[step:], checkpoint.name
        assert torch.equal(resumed.layer.weight, whole.layer.weight)
