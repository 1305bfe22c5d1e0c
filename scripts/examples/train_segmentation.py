"""Train a torchvision model to label each pixel, on one device.

    shardkit pack images packed --masks masks --size 512
    python train_segmentation.py packed --classes 21

It needs torch and torchvision, and prints a line of JSON after each epoch.
"""

import argparse
import json

import torch
import torchvision

from shardkit import IMAGENET, Reader, ScaleJitter, augment

IGNORED = 255  # padding, and what the masks themselves leave unlabelled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a dataset that was packed with masks")
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--model", default="lraspp_mobilenet_v3_large")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=16)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    reader = Reader(
        args.data,
        args.batch_size,
        shuffle=True,
        seed=0,
        drop_last=True,
        crop=ScaleJitter(args.size, scale=(0.5, 2.0), flip=True),
        augment=[augment.RandomRotation(10, "bilinear"), augment.ColorJitter(0.3, 0.3, 0.3)],
        normalize=IMAGENET,
        masks=True,
        mask_fill=IGNORED,
        device=device,
    )
    torch.manual_seed(0)
    model = torchvision.models.get_model(
        args.model, num_classes=args.classes, weights_backbone=None
    )
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-3)
    for epoch in range(args.epochs):
        losses = []
        for batch in reader:
            scores = model(batch.images)["out"]
            loss = torch.nn.functional.cross_entropy(scores, batch.masks, ignore_index=IGNORED)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        print(json.dumps({"epoch": epoch, "loss": torch.stack(losses).mean().item()}), flush=True)


if __name__ == "__main__":
    main()
