"""Train a torchvision ResNet without labels, by SimCLR, on one device.

    python train_simclr.py packed/train

It needs torch and torchvision, and prints a line of JSON after each epoch.
"""

import argparse
import json

import torch
import torchvision
from torch import nn

from shardkit import IMAGENET, RandomResizedCrop, Reader, augment

TEMPERATURE = 0.2


def contrastive_loss(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Each view should find its partner among all the others of the batch."""
    features = nn.functional.normalize(torch.cat([first, second]))
    likeness = (features @ features.T / TEMPERATURE).fill_diagonal_(-torch.inf)
    partners = torch.arange(len(features), device=features.device).roll(len(first))
    return nn.functional.cross_entropy(likeness, partners)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a packed dataset")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=256)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    view = [
        RandomResizedCrop(args.size, flip=True),
        augment.RandomApply([augment.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
        augment.RandomGrayscale(0.2),
        augment.RandomApply([augment.GaussianBlur(args.size // 10 | 1)], p=0.5),
    ]
    options = {"shuffle": True, "drop_last": True, "normalize": IMAGENET, "device": device}
    reader = Reader(args.data, args.batch_size, views=[view, view], seed=0, **options)

    torch.manual_seed(0)
    encoder = torchvision.models.get_model(args.model, num_classes=512)
    model = nn.Sequential(encoder, nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 128)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for epoch in range(args.epochs):
        losses = []
        for views, _ in reader:
            loss = contrastive_loss(*model(torch.cat(views)).chunk(2))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        print(json.dumps({"epoch": epoch, "loss": torch.stack(losses).mean().item()}), flush=True)


if __name__ == "__main__":
    main()
