"""A torchvision v2 pipeline as the `transform`, called as its detection recipes call it."""

import numpy as np

from shardkit.imaging.levels import Levels
from shardkit.reading.decode.interface import Outputs
from shardkit.reading.decode.transform.results import as_given, as_picture
from shardkit.reading.decode.transform.targets import TargetCalls


class TorchvisionCalls(TargetCalls):
    def move(self, given: Outputs) -> Outputs:
        import torch
        from torchvision import tv_tensors

        target, size = {}, given["images"].shape[:2]
        if self.spec.masks:
            target["masks"] = tv_tensors.Mask(given["masks"].copy())
        if self.spec.boxes:
            boxes = given["boxes"].copy()
            target["boxes"] = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size)
            target["labels"] = torch.tensor(given["box_labels"])
        levels = Levels.of(None, given["images"].shape[2])
        image, target = self.function(as_given(given["images"], levels), target)
        moved = {"images": as_picture(image, self.spec.transform_levels)}
        if self.spec.masks:
            moved["masks"] = target["masks"]
        if self.spec.boxes:
            moved["boxes"], moved["box_labels"] = np.asarray(target["boxes"]), target["labels"]
        return moved
