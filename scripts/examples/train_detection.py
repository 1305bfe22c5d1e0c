"""Train torchvision's SSDlite to find objects, on one device.

    shardkit pack train2017 packed --labels instances_train2017.json --size 512
    python train_detection.py packed

It needs torch and torchvision, and prints a line of JSON after each epoch. At the end it prints the
likeliest box of the first picture, in the pixels of the source file.
"""

import argparse
import json

import torch
from torchvision.models.detection import ssdlite320_mobilenet_v3_large

from shardkit import Dataset, Letterbox, Reader, ScaleJitter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a dataset that was packed with boxes and their names")
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=24)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    dataset = Dataset(args.data)
    options = {"dtype": "float32", "device": device}  # from 0 to 1: the model normalises them
    crop = ScaleJitter(args.size, scale=(0.5, 1.5), flip=True)
    order = {"shuffle": True, "seed": 0, "drop_last": True}
    reader = Reader(dataset, args.batch_size, crop=crop, boxes=True, **order, **options)
    torch.manual_seed(0)
    classes = ["background", *dataset.box_classes]
    model = ssdlite320_mobilenet_v3_large(num_classes=len(classes), weights_backbone=None)
    model.transform.fixed_size = args.size, args.size
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-3)
    for epoch in range(args.epochs):
        losses = []
        for batch in reader:
            pairs = zip(batch.boxes, batch.box_labels, strict=True)
            targets = [{"boxes": boxes, "labels": labels + 1} for boxes, labels in pairs]
            loss = sum(model(batch.images, targets).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        print(json.dumps({"epoch": epoch, "loss": torch.stack(losses).mean().item()}), flush=True)

    (batch,) = Reader(dataset.select([0]), 1, crop=Letterbox(args.size, fill=0), **options)
    with torch.no_grad():
        (found,) = model.eval()(batch.images)
    top, left, height, width = batch.crop_boxes[0].tolist()
    corners = found["boxes"][0].cpu().view(2, 2) / args.size
    box = corners * torch.tensor([width, height]) + torch.tensor([left, top])
    name = classes[found["labels"][0]]
    print(json.dumps({"key": batch.keys[0], "class": name, "box": box.flatten().tolist()}))


if __name__ == "__main__":
    main()
