"""The loop of a text-to-image model: aspect buckets, tokenised captions and SDXL's conditioning.

    shardkit pack captioned packed --size 1024
    python train_text_to_image.py packed

The model and the tokenizer are tiny ones of its own, so it needs only torch. It prints a line of
JSON after each epoch.
"""

import argparse
import json
import zlib

import torch
from torch import nn

from shardkit import Buckets, Reader, bucket_shapes

WORDS, TOKENS, WIDTH = 4096, 32, 32


def tokenize(captions: list[bytes]) -> torch.Tensor:
    """Any function of a batch's captions will do, such as a Hugging Face tokenizer's call."""
    tokens = torch.zeros(len(captions), TOKENS, dtype=torch.int64)
    for row, caption in zip(tokens, captions, strict=True):
        words = caption.lower().split()[:TOKENS]
        row[: len(words)] = torch.tensor([1 + zlib.crc32(word) % (WORDS - 1) for word in words])
    return tokens


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.text, self.sizes = nn.EmbeddingBag(WORDS, WIDTH, padding_idx=0), nn.Linear(6, WIDTH)
        self.inner, self.outer = nn.Conv2d(3, WIDTH, 3, padding=1), nn.Conv2d(WIDTH, 3, 1)

    def forward(self, noisy: torch.Tensor, text: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        condition = self.text(text) + self.sizes(sizes / 1024)
        return self.outer((self.inner(noisy) + condition[..., None, None]).relu())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a dataset that was packed with captions")
    parser.add_argument("--size", type=int, default=1024, help="the side of the square bucket")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=8)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    reader = Reader(
        args.data,
        args.batch_size,
        shuffle=True,
        seed=0,
        crop=Buckets(bucket_shapes(args.size**2, args.size // 16), random=True),
        normalize=(0.5, 0.5),
        fields={"txt": tokenize},
        device=device,
    )
    torch.manual_seed(0)
    model = Denoiser().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for epoch in range(args.epochs):
        losses, shapes = [], set()
        for batch in reader:
            shape = torch.tensor(batch.images.shape[2:]).expand(len(batch.images), 2)
            corner = batch.crop_boxes[:, :2] * shape / batch.crop_boxes[:, 2:]  # after the resize
            sizes = torch.cat([batch.original_sizes, corner, shape], dim=1)
            noise, text = torch.randn_like(batch.images), batch.fields["txt"].to(device)
            guess = model(batch.images + noise, text, sizes.to(device))
            loss = nn.functional.mse_loss(guess, noise)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
            shapes.add(batch.images.shape[2:])
        report = {"epoch": epoch, "loss": torch.stack(losses).mean().item(), "shapes": len(shapes)}
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
