"""The examples in the docs, run as they stand, and the links between the pages."""

import io
import re
import shlex
import shutil
import subprocess
import sys
import tarfile

import lightning
import pytest
import torch
from PIL import Image
from support.annotated import pair, write_scenes
from support.in_process import shardkit_command
from training.launch import ROOT

pytestmark = pytest.mark.filterwarnings("ignore", "error::shardkit.ShardkitWarning")

BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
OUTPUT = re.compile(r"^```text\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def small_model():
    pool = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    return torch.nn.Sequential(*pool, torch.nn.Linear(3, 3))


class Module(lightning.LightningModule):
    def __init__(self, step):
        super().__init__()
        self.model, self.step = small_model(), step

    def training_step(self, batch):
        self.step(*batch)
        return self.model(batch.images).sum()

    def validation_step(self, batch):
        self.model(batch.images)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def folder(photos, tmp_path, monkeypatch):
    """What the examples expect to find. Each source has 96 images."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    shutil.copytree(photos, "imagenet")
    files = sorted(photos.glob("train/*/*.jpg"), key=lambda path: int(path.stem))
    for name in ("tars", "captioned"):
        (tmp_path / name).mkdir()
    for shard in range(2):
        with tarfile.open(f"tars/train-{shard}.tar", "w") as archive:
            for path in files[shard::2]:
                archive.add(path, path.name)
                label = tarfile.TarInfo(f"{path.stem}.cls")
                label.size = 1
                archive.addfile(label, io.BytesIO(b"%d" % (int(path.stem) % 3)))
                shutil.copy(path, "captioned")
                (tmp_path / f"captioned/{path.stem}.txt").write_text(f"très {path.parent.name}")
    return tmp_path


def run_commands(lines):
    for line in lines.splitlines():
        subprocess.run([sys.executable, "-m", *shlex.split(line)], check=True)


def run_examples(page):
    """Gives the number of samples that each Python example trained on."""
    counts = []

    def train_step(images, labels):
        assert images.shape in [(len(labels), 3, side, side) for side in (160, 224)]
        assert images.is_floating_point() and images.min() < 0
        if isinstance(labels, list):
            labels = torch.tensor(
                [["très blue", "très green", "très red"].index(x) for x in labels]
            )
        assert labels.dtype == torch.int64
        # The tint tells the class, unless an augmentation has changed the colours.
        matches[-1] += (2 - images.float().mean((2, 3)).argmax(1) == labels).tolist()
        counts[-1] += len(labels)

    model, matches = small_model(), []
    model.register_forward_hook(lambda _, inputs, out: counts.append(counts.pop() + len(out)))
    names = {
        "batch_size": 32,
        "epochs": 2,
        "device": "cpu",
        "train_step": train_step,
        "lightning_module": Module(train_step),
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
    }
    for language, code in BLOCK.findall((ROOT / "docs" / page).read_text()):
        if language == "sh":
            run_commands(code)
        else:
            counts.append(0)
            matches.append([])
            exec(code, names)
            assert sum(matches[-1]) >= 0.6 * len(matches[-1]), code
    return counts


def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs/tutorial.md").read_text(), {}
    for language, code in BLOCK.findall(page):
        if language == "sh":
            run_commands(code)
        else:
            exec(code, names)
    assert capsys.readouterr().out == "".join(OUTPUT.findall(page))
    assert (tmp_path / "batch.png").exists()


def test_augmentation(folder):
    run_commands("shardkit pack imagenet packed --workers 0")
    assert run_examples("augmentation.md") == [96, 96, 192]
    assert (folder / "batch.png").exists()


def test_geometry(folder):
    write_scenes(folder / "scenes", 18)
    names = {"device": "cpu"}
    for _, code in BLOCK.findall((ROOT / "docs/geometry.md").read_text()):
        exec(code, names)
    assert names["masks"].shape == (2, 128, 128) and len(names["boxes"]) == 2
    assert names["moved"].shape == (2, 2, 3)
    assert set(names["tokens"]) == {2} and names["height"] % 16 == 0
    points = names["points"].expand(2, 2, 3)
    assert not torch.allclose(names["moved"], points)
    torch.testing.assert_close(names["back"], points, atol=0.01, rtol=0)


def test_paired_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, key in ("LR", "image"), ("HR", "hr"):
        (tmp_path / name).mkdir()
        Image.fromarray(pair(0)[key]).save(f"{name}/0.png")
    section = (ROOT / "docs/samples.md").read_text().partition("## Paired images")[2]
    (_, command), (_, code) = BLOCK.findall(section)[:2]
    shardkit_command(*command.split()[1:])
    exec(code, names := {})
    assert names["small"].shape == (1, 3, 16, 16) and names["large"].shape == (1, 3, 64, 64)


def test_whole_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scenes(tmp_path / "scenes", 4)
    page, names = (ROOT / "docs/samples.md").read_text(), {}
    for _, code in BLOCK.findall(page.partition("## Your own code")[2])[:2]:
        exec(code, names)
    assert names["masks"].shape == (4, 128, 128) and names["cuts"].shape == (4, 8, 8, 3)
    assert sorted(names["labels"] > 0) == [False, True, True, True]


def test_migrating(folder):
    assert run_examples("migrating.md") == [96, 96, 96, 192]


def test_training(folder, packed):
    shutil.copytree(packed, "packed")
    assert run_examples("training.md") == [96, 192, 96, 192, 192, 96]


def test_any_order(folder, packed):
    shutil.copytree(packed, "packed")
    assert run_examples("any-order.md") == [96, 96]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_script_paths_exist(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
    for script in re.findall(r"\bscripts/[\w/]+\.(?:py|sh)", page.read_text()):
        assert (ROOT / script).exists(), script
