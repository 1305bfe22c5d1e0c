"""Train a small ViT with Hugging Face's `Trainer`, on a packed dataset.

    torchrun --nproc-per-node 8 with_transformers.py packed/train --output_dir out ...

It takes the flags of `TrainingArguments`. --resume_from_checkpoint carries on at the next batch.
"""

from collections.abc import Iterator
from typing import Any

import transformers
import transformers.trainer

from shardkit import IMAGENET, Dataset, RandomResizedCrop, Reader


class Inputs(Reader):
    def __iter__(self) -> Iterator[Any]:
        return ({"pixel_values": b.images, "labels": b.labels} for b in super().__iter__())


class ReaderTrainer(transformers.Trainer):
    def get_train_dataloader(self) -> Reader:
        return self.train_dataset

    def skip_first_batches(self, reader: Reader, steps: int) -> Reader:
        reader.set_epoch(int(self.state.epoch), step=steps)
        return reader


def main() -> None:
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    parser.add_argument("data", help="a packed dataset")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--layers", type=int, default=12)
    training, args = parser.parse_args_into_dataclasses()
    dataset = Dataset(args.data)
    reader = Inputs(
        dataset,
        training.per_device_train_batch_size,
        shuffle=True,
        seed=training.seed,
        crop=RandomResizedCrop(args.size, flip=True),
        normalize=IMAGENET,
        device=training.device,
    )
    transformers.set_seed(training.seed)
    config = transformers.ViTConfig(
        image_size=args.size,
        num_labels=len(dataset.classes),
        num_hidden_layers=args.layers,
        hidden_size=192,
        intermediate_size=768,
    )
    trainer = ReaderTrainer(
        transformers.ViTForImageClassification(config), training, train_dataset=reader
    )
    transformers.trainer.skip_first_batches = trainer.skip_first_batches  # 4.57 has no hook for it
    trainer.train(training.resume_from_checkpoint)


if __name__ == "__main__":
    main()
