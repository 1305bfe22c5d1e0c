"""A dataset whose pictures, masks and boxes all show the same rectangles."""

import numpy as np

import shardkit

COLOURS = np.array([[40, 40, 40], [250, 30, 30], [30, 250, 30], [30, 30, 250]], np.uint8)


def scene(number, height, width):
    """Up to three rectangles, side by side. Rectangle k has the value k and the colour k."""
    random, mask, boxes = np.random.default_rng(number), np.zeros((height, width), np.uint8), []
    for place in range(number % 4):
        left = place * width // 3 + random.integers(width // 12)
        top = random.integers(height // 2)
        right, bottom = left + width // 5, top + random.integers(height // 4, height // 2)
        mask[top:bottom, left:right] = place + 1
        boxes.append([left, top, right, bottom])
    return {
        "image": COLOURS[mask],
        "mask": mask,
        "boxes": np.reshape(boxes, (-1, 4)),
        "box_labels": list(range(1, len(boxes) + 1)),
        "label": number % 4,
        "key": f"scene-{number}",
        "txt": f"scene {number}",
    }


def shape_of(number):
    return 60 + number * 13 % 70, 60 + number * 29 % 80


def write_scenes(folder, count=24, **options):
    scenes = (scene(number, *shape_of(number)) for number in range(count))
    shardkit.pack(scenes, folder, **{"workers": 0, "shuffle": False, **options})
    return folder


def pair(number):
    """Noise, with other noise at four times the size, and depths at twice the size."""
    random, (height, width) = np.random.default_rng(number), (24 + number % 3, 33 + number % 5)
    return {
        "image": random.integers(256, size=(height, width, 3), dtype=np.uint8),
        "hr": random.integers(256, size=(4 * height, 4 * width, 3), dtype=np.uint8),
        "depth": random.uniform(1, 80, (2 * height, 2 * width)).astype(np.float32),
        "key": f"pair-{number}",
    }
