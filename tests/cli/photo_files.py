"""The photos and the options that the tests of the commands share."""

from pathlib import Path

import numpy as np
from PIL import Image

COLORS = {"007": (220, 40, 40), "=1+1": (40, 220, 40), "grüne, ä": (40, 40, 220)}
SMALL_MODEL_OPTIONS = ["--backbone", "mlp", "--weights", "none", "--size", "4", "--device", "cpu"]


def write_photos(directory, count=4, colors=COLORS):
    """Write photos of mixed sizes, with one color for each class. Return the label of each path."""
    rng, labels = np.random.default_rng(list(directory.encode())), {}
    for label, color in colors.items():
        Path(directory, label).mkdir(parents=True)
        for i in range(count):
            pixels = color + rng.integers(-30, 30, size=(10 + i, 14, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(path := f"{directory}/{label}/{i}.jpg")
            labels[path] = label
    return labels
