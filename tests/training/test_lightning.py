import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from shardkit import IMAGENET, RandomResizedCrop, Reader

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
    model, common = Model(), {"normalize": IMAGENET, "device": device, "seed": 0}
    with Reader(dataset, 10, shuffle=True, **common) as train, Reader(dataset, 10, **common) as val:
        trainer(**options).fit(model, train, val if validate else None, ckpt_path=checkpoint)
    return model


def plain_loop(dataset, steps=None):
    with Reader(dataset, 10, shuffle=True, seed=0) as reader:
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


def test_a_sampler_without_epochs_resumes_after_a_limited_epoch(numbered, tmp_path):
    def trained(checkpoint=None, **options):
        with Reader(numbered, 10, sampler=range(45), normalize=IMAGENET, device="cpu") as train:
            fitting = trainer(limit_train_batches=3, **options)
            fitting.fit(model := Model(), train, ckpt_path=checkpoint)
        return model.trained

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=3)
    assert trained(callbacks=[saver])[3:] == trained(tmp_path / "step=3.ckpt")


class Noting(lightning.LightningModule):
    """Keeps each step's samples and pixels, for each loader. It looks at a batch in `hooks`."""

    def __init__(self, hooks=()):
        super().__init__()
        self.weight, self.steps, self.validated = torch.nn.Parameter(torch.ones(1)), [], []
        for hook in hooks:
            setattr(self, hook, self.look)

    def look(self, *_):
        for loaders in (self.trainer.train_dataloader, self.trainer.val_dataloaders):
            for loader in loaders if isinstance(loaders, list) else filter(None, [loaders]):
                next(iter(loader))

    def training_step(self, batches):
        self.steps.append([(b.indices.tolist(), b.images.numpy().tobytes()) for b in batches])
        return self.weight.square().sum()

    def validation_step(self, batch):
        self.validated += batch.indices.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def cropping(dataset, batch_size=10):
    return Reader(dataset, batch_size, shuffle=True, crop=RandomResizedCrop(4), device="cpu")


def noted(numbered, sizes=(10,), hooks=(), checkpoint=None, **options):
    model = Noting(hooks)
    torch.manual_seed(bool(checkpoint))  # a resumed reader takes its seed from the checkpoint
    train = [cropping(numbered, size) for size in sizes]
    trainer(**options).fit(model, train, Reader(numbered, 10, device="cpu"), ckpt_path=checkpoint)
    return model


def assert_whole_epochs_with_fresh_crops(steps):
    for first in range(0, len(steps), 5):
        assert sorted(i for step in steps[first : first + 5] for i in step[0][0]) == [*range(45)]
    pixels = [each for step in steps for _, each in step]
    assert len(set(pixels)) == len(pixels)


HOOKS = [
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_train_epoch_end",
    "on_validation_epoch_start",
    "on_validation_batch_end",
    "on_validation_epoch_end",
]


@pytest.mark.parametrize("hooks", [HOOKS[:1], HOOKS[1:2], HOOKS[2:6], HOOKS], ids=len)
def test_hooks_may_look_at_batches(numbered, tmp_path, hooks):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    whole = noted(numbered, hooks=hooks, callbacks=[saver])
    assert len(whole.steps) == 15 and whole.validated == [*range(20), *[*range(45)] * 3]
    assert_whole_epochs_with_fresh_crops(whole.steps)
    for step in (1, 5, 7):
        resumed = noted(numbered, hooks=hooks, checkpoint=tmp_path / f"step={step}.ckpt")
        assert [each[0][0] for each in resumed.steps] == [each[0][0] for each in whole.steps[step:]]
        assert_whole_epochs_with_fresh_crops(whole.steps[:step] + resumed.steps)
        # Looks in a row use up draws, and a resumed run does not make those before its first step.
        assert resumed.steps == whole.steps[step:] or len(hooks) > 1


def test_a_shorter_loader_is_cycled_with_fresh_crops_and_resumes(numbered, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    whole = noted(numbered, (10, 23), callbacks=[saver])
    assert_whole_epochs_with_fresh_crops(whole.steps)
    for step in (1, 3, 5, 8):
        resumed = noted(numbered, (10, 23), checkpoint=tmp_path / f"step={step}.ckpt")
        assert [each[0] for each in resumed.steps] == [each[0] for each in whole.steps[step:]]
        assert_whole_epochs_with_fresh_crops(whole.steps[:step] + resumed.steps)


def test_without_a_seed_an_epochs_checkpoint_goes_on_with_whole_epochs(numbered, tmp_path):
    """Lightning does not load a loader's state from one."""
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, save_on_train_epoch_end=True)
    whole = noted(numbered, callbacks=[saver])
    resumed = noted(numbered, checkpoint=tmp_path / "step=5.ckpt")
    assert len(resumed.steps) == 10
    assert_whole_epochs_with_fresh_crops(whole.steps[:5] + resumed.steps)


@pytest.mark.parametrize("first", [{}, {"max_steps": 7}], ids=str)
def test_a_second_fit_has_whole_epochs_and_fresh_crops(numbered, first):
    models, train = (Noting(), Noting()), [cropping(numbered)]
    for model, options in zip(models, (first, {}), strict=True):
        trainer(**options).fit(model, train)
    assert len(models[1].steps) == 15
    assert_whole_epochs_with_fresh_crops(models[1].steps)
    assert not any(step in models[0].steps for step in models[1].steps)


def test_what_needs_a_real_dataloader_says_so(numbered):
    with pytest.raises(ValueError, match="DataLoader"):
        noted(numbered, overfit_batches=2)
    with pytest.raises(TypeError, match="DataLoader"):
        lightning.Fabric(accelerator="cpu").setup_dataloaders(cropping(numbered))
