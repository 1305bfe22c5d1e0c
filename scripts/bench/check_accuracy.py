"""Show what packing costs a pretrained model, against the originals through torchvision.

    python scripts/bench/check_accuracy.py imagenet/val --classes synsets.txt

Validation: the share of images on which a split that is packed with the defaults, and read by a
Reader, gives the originals' prediction. Exits with 1 if that is under `--agreement` at any side.

Training: the loss on random crops from a pack of each size, above the loss on the same crops of
the originals. The standard error is over images, as the crops of one are not independent.

FOLDER has a folder of images for each class. `--classes` lists the model's classes in label
order; without it they are FOLDER's own, sorted. timm downloads the weights on first use.
"""

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from harness import argument_parser
from PIL import Image
from torchvision import datasets
from torchvision import transforms as T

import shardkit


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--classes", type=Path)
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a name that timm knows")
    parser.add_argument("--sides", type=int, nargs="*", default=[224, 288], help="to validate at")
    parser.add_argument("--eval-size", type=int, help="for pack, in place of its default")
    parser.add_argument("--agreement", type=float, default=99.5, metavar="PERCENT")
    parser.add_argument("--sizes", type=int, nargs="*", default=[256, 384, 0], help="to train from")
    parser.add_argument("--crops", type=int, default=2, help="training crops of each image")
    parser.add_argument("--workers", type=int, help="for pack; 0 runs without Ray")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


class Model:
    def __init__(self, name: str, device: str) -> None:
        self._network = timm.create_model(name, pretrained=True).eval().to(device)
        self._device, config = device, timm.data.resolve_model_data_config(self._network)
        self.side, self.crop_share = config["input_size"][-1], config["crop_pct"]
        self.interpolation = config["interpolation"]
        self._normalize = T.Normalize(config["mean"], config["std"])

    @torch.inference_mode()
    def logits(self, pictures: Sequence[torch.Tensor]) -> torch.Tensor:
        """Of uint8 pictures. One that equals the first is not run again."""
        others = [n for n, each in enumerate(pictures) if not torch.equal(each, pictures[0])]
        batch = torch.stack([pictures[n] for n in (0, *others)]).to(self._device)
        found = self._network(self._normalize(batch / 255)).cpu()
        logits: torch.Tensor = found[0].repeat(len(pictures), 1)
        logits[others] = found[1:]
        return logits


def packed(args: argparse.Namespace, dest: Path, **options: Any) -> shardkit.Dataset:
    shardkit.pack(args.folder, dest, classes=args.classes, workers=args.workers, **options)
    dataset = shardkit.Dataset(dest)
    files = {
        Path(path).relative_to(args.folder).as_posix()
        for path, _ in datasets.ImageFolder(args.folder).samples
    }
    if odd := files ^ set(dataset.keys):
        sys.exit(f"ImageFolder and pack differ on these files: {sorted(odd)}")
    return dataset


def original(folder: Path, key: str) -> Image.Image:
    return Image.open(folder / key).convert("RGB")


def validate(model: Model, folder: Path, dataset: shardkit.Dataset, side: int) -> dict[str, float]:
    resize, filter = int(side / model.crop_share), model.interpolation
    steps = T.Resize(resize, T.InterpolationMode(filter)), T.CenterCrop(side), T.PILToTensor()
    crop, rows = shardkit.CenterCrop(side, resize, interpolation=filter), []
    with shardkit.Reader(dataset, 64, crop=crop, upscale=True, device="cpu") as reader:
        for batch in reader:
            for key, label, ours in zip(batch.keys, batch.labels, batch.images, strict=True):
                theirs = T.Compose(steps)(original(folder, key))
                before, after = model.logits([theirs, ours]).argmax(1)
                rows.append([before == label, after == label, before == after])
    shares = torch.tensor(rows).double().mean(0).tolist()
    names = "top1_originals", "top1_packed", "same_prediction"
    return {name: round(100 * share, 2) for name, share in zip(names, shares, strict=True)}


def training_losses(
    model: Model, folder: Path, packs: Sequence[shardkit.Dataset], crops: int
) -> torch.Tensor:
    """For each image, the mean loss on its original and then on each pack's picture."""
    rows = []
    for samples in zip(*packs, strict=True):  # they are shuffled alike
        (key,), label = {each.key for each in samples}, samples[0].label
        pictures = [original(folder, key), *(Image.fromarray(each.image()) for each in samples)]
        losses = []
        for _ in range(crops):
            box = T.RandomResizedCrop.get_params(pictures[0], [0.08, 1], [3 / 4, 4 / 3])
            logits = model.logits([cut(each, box, pictures[0], model) for each in pictures])
            losses.append(-logits.log_softmax(1)[:, label])
        rows.append(torch.stack(losses).mean(0))
    return torch.stack(rows).double()


def cut(picture: Image.Image, box: Sequence[int], source: Image.Image, model: Model) -> Any:
    """`box` is in the source's pixels, and is not rounded to the picture's."""
    top, left, height, width = box
    x, y = (
        [edge * stored / whole for edge in edges]
        for edges, stored, whole in (
            ((left, left + width), picture.width, source.width),
            ((top, top + height), picture.height, source.height),
        )
    )
    filter = Image.Resampling[model.interpolation.upper()]
    return T.PILToTensor()(picture.resize((model.side,) * 2, filter, (x[0], y[0], x[1], y[1])))


def mean_and_error(values: torch.Tensor) -> dict[str, float]:
    error = values.std().item() / math.sqrt(len(values))
    return {"mean": round(values.mean().item(), 4), "standard_error": round(error, 4)}


def kilobytes(dataset: shardkit.Dataset) -> float:
    return round(sum(len(sample.encoded) for sample in dataset) / len(dataset) / 1000, 1)


def main() -> int:
    args = parse_arguments()
    model = Model(args.model, args.device)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        val = packed(args, Path(scratch, "val"), eval_size=args.eval_size)
        scores = {side: validate(model, args.folder, val, side) for side in args.sides}
        print(json.dumps({"images": len(val), "kb": kilobytes(val), "validation": scores}))
        if packs := [packed(args, Path(scratch, f"train-{n}"), size=n) for n in args.sizes]:
            before, *others = training_losses(model, args.folder, packs, args.crops).T
            costs = {
                size: {"kb": kilobytes(each), **mean_and_error(losses - before)}
                for size, each, losses in zip(args.sizes, packs, others, strict=True)
            }
            loss = mean_and_error(before)
            print(json.dumps({"crops": args.crops, "loss": loss, "loss_above_that": costs}))
    return int(any(each["same_prediction"] < args.agreement for each in scores.values()))


if __name__ == "__main__":
    sys.exit(main())
