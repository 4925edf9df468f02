"""The rates at which `find_near_duplicates` groups copies of photos, and images that are distinct.

    SKDD_TEST_DATA=DIRECTORY python benchmarks/duplicates.py [photos] [similar] [scaling]

`photos` writes originals and copies to files, and reads them as `TransferClassifierCV` does. `similar` has sets of
distinct images that look alike. `--tuning` selects the photos and the seed on which the thresholds were chosen.
"""

import argparse
import io
import os
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import describe_hardware, get_peak_megabytes
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_digits

from skdd._config.run_spec import InputSpec
from skdd._config.settings import Settings
from skdd._data.sample_source import to_sample_source
from skdd._data.validation import load_samples
from skdd._selection.duplicates import find_near_duplicates

COPY_KINDS = ("resized", "JPEG", "WebP", "resized JPEG", "resized WebP")
FILTERS = ("NEAREST", "BOX", "BILINEAR", "BICUBIC", "LANCZOS")
# Each photo set, with the size at which it is read.
PHOTO_SETS = (("ants_bees", 224), ("ants_bees", 32), ("cifar10", 32), ("food10", 32), ("cifar10", 128))


def load_photos(name, is_tuning):
    """Return PIL images from the training split if `is_tuning`, and otherwise from the validation or test split."""
    directory = Path(os.environ["SKDD_TEST_DATA"]) / "data"
    if name == "ants_bees":
        with zipfile.ZipFile(directory / "ants_bees.zip") as archive:
            paths = [path for path in archive.namelist() if path.split("/")[1] == ("train" if is_tuning else "val")]
            return [Image.open(archive.open(path)).convert("RGB") for path in paths]
    sys.path.insert(0, str(directory))
    import sheets

    return [Image.fromarray(image) for image in sheets.load(name, "train" if is_tuning else "test", 1000)[0]]


def encode_copy(image, kind, rng):
    """Return the file content of a copy: scaled by 0.25 to 2 (log-uniform), compressed at quality 30 to 95, or both."""
    if "resized" in kind:
        scale = 2 ** rng.uniform(-2, 1)
        image = image.resize([round(scale * length) for length in image.size], Image.Resampling[rng.choice(FILTERS)])
    file_format = "BMP" if kind == "resized" else kind.split()[-1]
    image.save(buffer := io.BytesIO(), file_format, quality=int(rng.integers(30, 96)))
    return buffer.getvalue()


def load_with_copies(photos, size_pixels, rng):
    """Return the samples of `photos` and of a copy of each of the first half, their InputSpec, and each copy's kind."""
    kinds = np.resize(COPY_KINDS, len(photos) // 2)
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.bmp") for index in range(len(photos) + len(kinds))]
        for path, photo in zip(paths, photos, strict=False):
            photo.save(path)
        for path, photo, kind in zip(paths[len(photos) :], photos, kinds, strict=False):
            path.write_bytes(encode_copy(photo, kind, rng))
        X, inputs = load_samples(paths, Settings(image_shape=(3, size_pixels, size_pixels)))
        return np.asarray(X), inputs, kinds


def compute_merged_fraction(sample_ids):
    """Return the fraction of the samples whose ID another one has too."""
    return np.mean(np.bincount(sample_ids)[sample_ids] > 1)


def report_photos(is_tuning):
    """Print the fraction of copies that are grouped with their original, and of originals grouped with another."""
    rows = []
    for name, size_pixels in PHOTO_SETS:
        photos = load_photos(name, is_tuning)
        for seed in range(3):
            rng = np.random.default_rng([seed, is_tuning])
            X, inputs, kinds = load_with_copies([photos[i] for i in rng.permutation(len(photos))], size_pixels, rng)
            original_ids, copy_ids = np.split(find_near_duplicates([to_sample_source(X)], inputs), [len(photos)])
            is_grouped = copy_ids == original_ids[: len(kinds)]
            rates = {kind: is_grouped[kinds == kind].mean() for kind in COPY_KINDS}
            rates |= {"all copies": is_grouped.mean(), "distinct": compute_merged_fraction(original_ids)}
            rows.append({"photos": f"{len(photos)} of {name}, read at {size_pixels}"} | rates)
    print(pd.DataFrame(rows).groupby("photos", sort=False).mean().round(3).to_string())


def draw_glyph(rng):
    """Draw a digit at 28 pixels, in one font, with a random size, stroke width, rotation and offset."""
    image, font = Image.new("L", (84, 84)), ImageFont.load_default(rng.uniform(55, 75))
    center = tuple(42 + rng.uniform(-4, 4, 2))
    ImageDraw.Draw(image).text(center, str(rng.integers(10)), 255, font, "mm", stroke_width=int(rng.integers(4)))
    return np.asarray(image.rotate(rng.uniform(-20, 20), Image.Resampling.BILINEAR).reduce(3))


def draw_radiograph(rng):
    """Draw a chest at 128 pixels: two dark ellipses with stripes, whose geometry varies by a few percent."""
    rows, columns = np.mgrid[-1:1:128j, -1:1:128j] * rng.normal(1, 0.04, (2, 1, 1)) + rng.normal(0, 0.03, (2, 1, 1))
    lungs = 1 / (1 + np.exp(6 * (np.hypot((np.abs(columns) - 0.42) / 0.3, rows / 0.65) - 1)))
    ribs = np.sin(rng.normal(24, 1) * (rows - 0.4 * columns**2) + rng.uniform(0, 6))
    tissue = gaussian_filter(rng.normal(0, 60, rows.shape), 4)
    return 200 * np.exp(-(columns**8)) - lungs * (130 + 15 * ribs) + tissue + rng.normal(0, 2, rows.shape)


def add_defect(tile, rng):
    """Return a copy of `tile` with sensor noise, and a dark square of 3 to 6 pixels."""
    tile, size_pixels = tile + rng.normal(0, 1, tile.shape), rng.integers(3, 7)
    top, left = rng.integers(len(tile) - size_pixels, size=2)
    tile[top : top + size_pixels, left : left + size_pixels] -= 80
    return tile


def make_similar_sets(is_tuning):
    """Yield the name and the images of each set of distinct images that look alike."""
    rng = np.random.default_rng([0, is_tuning])
    digits = np.rint(load_digits().images * 255 / 16).astype(np.uint8)
    yield "8-pixel digits", digits
    yield "the same, enlarged to 32", [Image.fromarray(x).resize((32, 32)) for x in digits[int(is_tuning) :: 2]]
    yield "28-pixel glyphs", [draw_glyph(rng) for _ in range(1000)]
    objects = [np.asarray(photo.resize((20, 20))) for photo in load_photos("cifar10", is_tuning)]
    yield "objects on white", np.pad(objects, ((0, 0), (22, 22), (22, 22), (0, 0)), constant_values=255)
    yield "simulated X-rays", [draw_radiograph(rng) for _ in range(500)]
    yield "20 simulated X-rays", [draw_radiograph(rng) for _ in range(20)]
    yield "near-blank images", rng.normal(rng.uniform(235, 245, (500, 1, 1)), 2, (500, 64, 64))
    tiles = 150 + gaussian_filter(rng.normal(0, 400, (100, 128, 128)), (0, 4, 4))
    yield "one tile, 500 defects", [add_defect(tiles[0], rng) for _ in range(500)]
    yield "100 tiles, 5 defects each", [add_defect(tile, rng) for tile in tiles for _ in range(5)]
    panorama = 128 + gaussian_filter(rng.normal(0, 1000, (64, 564)), 8)
    yield "a pan of 1 pixel a frame", [panorama[:, start : start + 64] for start in range(500)]


def report_similar(is_tuning):
    """Print the fraction of each set of similar images that is grouped, and the size of its largest group."""
    for name, images in make_similar_sets(is_tuning):
        X, inputs = load_samples(np.rint(np.clip(images, 0, 255)).astype(np.uint8), Settings())
        sample_ids = find_near_duplicates([to_sample_source(X)], inputs)
        fraction, max_size = compute_merged_fraction(sample_ids), np.bincount(sample_ids).max()
        print(f"{name:28}{len(X):5} images, {fraction:6.1%} grouped, largest group {max_size}")


def report_scaling(is_tuning):
    """Print the time and the peak memory for random 32-pixel images, of which a tenth are noisy copies."""
    rng = np.random.default_rng(0)
    for image_count in (20_000, 200_000):
        X, copy_count = np.empty((image_count, 32, 32, 3), np.uint8), image_count // 10
        for chunk in np.split(X, 200):
            chunk[:] = rng.integers(250, size=(len(chunk), 4, 4, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
        X[-copy_count:] = X[:copy_count] + rng.integers(6, size=X[:copy_count].shape, dtype=np.uint8)
        start_time, start_megabytes = time.process_time(), get_peak_megabytes()
        sample_ids = find_near_duplicates([to_sample_source(X)], InputSpec(X.shape[1:], True))
        seconds, megabytes = time.process_time() - start_time, get_peak_megabytes() - start_megabytes
        fraction = np.mean(sample_ids[:copy_count] == sample_ids[-copy_count:])
        print(
            f"{image_count:,} images: {seconds:.1f} CPU s, peak +{megabytes:.0f} MB, {fraction:.1%} of copies grouped"
        )


if __name__ == "__main__":
    reports = {"photos": report_photos, "similar": report_similar, "scaling": report_scaling}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="*", choices=reports)
    parser.add_argument("--tuning", action="store_true")
    options = parser.parse_args()
    if "SKDD_TEST_DATA" not in os.environ:
        parser.error("set SKDD_TEST_DATA to the directory of reference data")
    print(describe_hardware())
    for report_name in options.reports or ("photos", "similar"):
        reports[report_name](options.tuning)
