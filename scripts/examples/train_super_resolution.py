"""Train a small network to enlarge pictures, on one device.

    shardkit pack DIV2K_train_LR_bicubic/X4 packed --paired hr=DIV2K_train_HR --size 0
    python train_super_resolution.py packed

It needs torch, and prints a line of JSON after each epoch.
"""

import argparse
import json

import torch
from torch import nn

from shardkit import Dataset, RandomCrop, Reader, augment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a dataset that was packed with --paired hr=WHERE")
    parser.add_argument("--size", type=int, default=48, help="of a crop of the small picture")
    parser.add_argument("--epochs", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=16)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    dataset = Dataset(args.data)
    scale = len(dataset[0].paired("hr")) // len(dataset[0].image())
    reader = Reader(
        dataset,
        args.batch_size,
        shuffle=True,
        seed=0,
        crop=RandomCrop(args.size, flip=True),
        augment=[augment.RandomVerticalFlip()],
        dtype="float32",  # both pictures, from 0 to 1
        paired=("hr",),
        device=device,
    )
    torch.manual_seed(0)
    model = nn.Sequential(  # ESPCN
        nn.Conv2d(3, 64, 5, padding=2),
        nn.Tanh(),
        nn.Conv2d(64, 32, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(32, 3 * scale**2, 3, padding=1),
        nn.PixelShuffle(scale),
    )
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=1e-3)
    for epoch in range(args.epochs):
        losses = []
        for batch in reader:
            loss = nn.functional.l1_loss(model(batch.images), batch.paired["hr"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        print(json.dumps({"epoch": epoch, "loss": torch.stack(losses).mean().item()}), flush=True)


if __name__ == "__main__":
    main()
