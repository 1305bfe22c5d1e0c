"""Train an embedding with the batch-hard triplet loss, on batches of P classes by K samples.

    python train_metric_learning.py packed/train

It needs torch and torchvision, and prints a line of JSON after each epoch.
"""

import argparse
import json
from collections.abc import Iterator

import numpy as np
import torch
import torchvision

from shardkit import IMAGENET, Dataset, RandomResizedCrop, Reader

MARGIN = 0.2


class ClassBatches:
    """Its batches depend on the epoch alone, so a reader can resume it exactly."""

    def __init__(self, labels: list[int], classes: int, each: int) -> None:
        order = np.argsort(labels, kind="stable")
        self.members = np.split(order, np.flatnonzero(np.diff(np.take(labels, order))) + 1)
        self.classes, self.each, self.steps = classes, each, len(labels) // (classes * each)
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[np.ndarray]:
        random = np.random.default_rng(self.epoch)
        for _ in range(self.steps):
            chosen = random.choice(len(self.members), self.classes, replace=False)
            yield np.concatenate([random.choice(self.members[one], self.each) for one in chosen])


def triplet_loss(features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Each sample's least like positive should beat its most like negative."""
    features = torch.nn.functional.normalize(features)
    likeness, same = features @ features.T, labels[:, None] == labels
    positive = likeness.masked_fill(~same, torch.inf).amin(1)
    negative = likeness.masked_fill(same, -torch.inf).amax(1)
    return (negative - positive + MARGIN).relu().mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a packed dataset with labels")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--classes", type=int, default=32, help="in a batch")
    parser.add_argument("--each", type=int, default=4, help="samples of each class")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    torch.manual_seed(0)
    dataset, crop = Dataset(args.data), RandomResizedCrop(args.size, (0.5, 1), flip=True)
    batches = ClassBatches(dataset.targets, args.classes, args.each)
    reader = Reader(dataset, batch_sampler=batches, crop=crop, normalize=IMAGENET, device=device)

    model = torchvision.models.get_model(args.model, num_classes=128).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for epoch in range(args.epochs):
        losses = []
        for images, labels in reader:
            loss = triplet_loss(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        print(json.dumps({"epoch": epoch, "loss": torch.stack(losses).mean().item()}), flush=True)


if __name__ == "__main__":
    main()
