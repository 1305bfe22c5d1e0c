"""Train a small class-conditional flow model on latents, on one device.

    python train_latents.py packed/latents

The dataset needs no images, only labels and a C,H,W array named `latent`:

    shardkit.pack(({"latent": encode(image), "label": y} for image, y in photos), "packed/latents")

It needs torch, and prints a line of JSON after each epoch.
"""

import argparse
import json

import torch
from torch import nn

from shardkit import Dataset, Reader


class Velocity(nn.Module):
    """Predicts the way from noise to a latent, given a point on it."""

    def __init__(self, channels: int, classes: int, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, width, 3, padding=1)
        self.label, self.time = nn.Embedding(classes, width), nn.Linear(1, width)
        middle, last = nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, channels, 1)
        self.rest = nn.Sequential(nn.SiLU(), middle, nn.SiLU(), last)

    def forward(
        self, noisy: torch.Tensor, times: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        condition = self.label(labels) + self.time(times[:, None])
        return self.rest(self.first(noisy) + condition[..., None, None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a packed dataset")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=256)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    dataset = Dataset(args.data)
    options = {"shuffle": True, "drop_last": True, "seed": 0, "device": device}
    reader = Reader(dataset, args.batch_size, fields=("latent",), **options)

    torch.manual_seed(0)
    channels, classes = len(dataset[0].array("latent")), max(dataset.targets) + 1
    model = Velocity(channels, classes, args.width).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for epoch in range(args.epochs):
        losses = []
        for batch in reader:
            latents = batch.fields["latent"].float()  # N,C,H,W, on the device already
            noise, times = torch.randn_like(latents), torch.rand(len(latents), device=device)
            noisy = torch.lerp(noise, latents, times[:, None, None, None])
            loss = nn.functional.mse_loss(model(noisy, times, batch.labels), latents - noise)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        print(json.dumps({"epoch": epoch, "loss": torch.stack(losses).mean().item()}), flush=True)


if __name__ == "__main__":
    main()
