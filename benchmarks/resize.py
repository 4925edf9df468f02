"""The accuracy of a linear probe with each `resize` mode, on wide images that are made from a directory of photos.

    python benchmarks/resize.py DIRECTORY

In "band", an image is the photo's central horizontal band. In "off-center", it is the square photo at a random
position on a noisy background.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score

from skdd import TransferClassifier

HEIGHT, INPUT_SIZE = 96, 160


def make_wide_images(photos, layout, aspect_ratio):
    """Return an image of `aspect_ratio` for each photo, in the "band" or "off-center" layout."""
    width, rng = HEIGHT * aspect_ratio, np.random.default_rng(0)
    if layout == "band":
        return np.stack([ImageOps.fit(photo, (width, HEIGHT)) for photo in photos])
    X = rng.integers(96, 160, (len(photos), HEIGHT, width, 3), dtype=np.uint8)
    for image, photo, left in zip(X, photos, rng.integers(width - HEIGHT + 1, size=len(X)), strict=True):
        image[:, left : left + HEIGHT] = ImageOps.fit(photo, (HEIGHT, HEIGHT))
    return X


def score_probe(X, y, resize):
    """Return the cross-validated accuracy of logistic regression on the features that `resize` gives."""
    model = TransferClassifier("timm/resnet18.a1_in1k", "pretrained", 5, 0, input_size=INPUT_SIZE, resize=resize)
    features = model.set_params(verbose=False).fit(X[[0, -1]], y[[0, -1]]).features(X)
    features = (features - features.mean(0)) / np.sqrt(features.var(0).sum())
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=4, random_state=0)
    return cross_val_score(LogisticRegression(alpha=0.1, max_iter=1000), features, y, cv=folds).mean()


def main(directory):
    paths = sorted(Path(directory).rglob("*/*.*"), key=lambda path: path.parent.name)
    photos, y = [Image.open(path).convert("RGB") for path in paths], np.array([path.parent.name for path in paths])
    for layout in ("band", "off-center"):
        for aspect_ratio in (2, 4):
            X = make_wide_images(photos, layout, aspect_ratio)
            scores = ", ".join(f"{resize} {score_probe(X, y, resize):.3f}" for resize in ("crop", "pad", "squash"))
            print(f"{layout} {aspect_ratio}:1, {len(X)} images: {scores}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
