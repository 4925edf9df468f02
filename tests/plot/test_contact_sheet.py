from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from skdd.plot import ContactSheetDisplay

IMAGE = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)


def make_table(row_count, **columns):
    indices = np.arange(row_count)
    defaults = {"index": 100 + indices, "given_label": "cat", "predicted_label": "dog"}
    return pd.DataFrame(defaults | {"label_quality": indices / 10, "is_issue": indices < 2} | columns)


def test_captions_and_flags_follow_the_rows():
    images = [IMAGE, 255 - IMAGE, IMAGE // 2]
    display = ContactSheetDisplay(images, make_table(3).set_axis([7, 3, 5])).plot()
    assert display.axes_[1].get_xlabel() == "index 101\ngiven: cat\npredicted: dog\nquality: 0.10"
    assert [ax.xaxis.label.get_fontweight() for ax in display.axes_] == ["bold", "bold", "normal"]
    assert display.axes_[1].spines["top"].get_linewidth() > display.axes_[2].spines["top"].get_linewidth()
    assert "2 of these 3 flagged" in display.figure_.get_suptitle() and len(display.figure_.axes) == 3
    for thumbnail, image in zip(display.images_, images, strict=True):
        np.testing.assert_allclose(thumbnail.get_array(), image / 255, atol=1e-6)


def test_path_column_replaces_the_index():
    table = make_table(3, path=["photos/cat/a.jpg", Path("b.png"), None])
    display = ContactSheetDisplay([IMAGE] * 3, table).plot()
    assert [ax.get_xlabel().splitlines()[0] for ax in display.axes_] == ["a.jpg", "b.png", "index 102"]


@pytest.mark.parametrize(
    "image",
    [
        IMAGE[..., 0],
        IMAGE[..., :1],
        IMAGE / 255,
        IMAGE / 60 - 2,
        IMAGE // 16,
        IMAGE.astype(np.uint16) * 16,
        np.tile(IMAGE[..., :1], 13),
        IMAGE[..., :2],
        IMAGE > 127,
    ],
)
def test_image_formats_use_the_display_range(image):
    display = ContactSheetDisplay([image], make_table(1)).plot()
    display.figure_.canvas.draw()
    values = display.images_[0].get_array()
    assert values.shape in ((12, 16), (12, 16, 3)) and 0 <= values.min() < 0.1 and 0.9 < values.max() <= 1


@pytest.mark.parametrize("value", [0, 255])
def test_single_pixel_keeps_its_brightness(value):
    display = ContactSheetDisplay([np.full((1, 1), value, np.uint8)], make_table(1)).plot()
    assert display.images_[0].get_array().tolist() == [[value / 255]]


@pytest.mark.parametrize("figsize", [None, (3.3, 3), (10, 2)])
def test_long_captions_stay_text_and_do_not_overlap(figsize):
    table = make_table(7, given_label="W" * 500, predicted_label="$x^$\n", path=f"{'long_name_' * 9}0042.jpg")
    display = ContactSheetDisplay([IMAGE] * 7, table).plot(figsize)
    display.figure_.canvas.draw()
    boxes = [ax.get_tightbbox() for ax in display.axes_]
    assert not any(box.overlaps(other) for box, other in combinations(boxes, 2))
    assert all(display.figure_.bbox.contains(*corner) for box in boxes for corner in box.corners())
    lines = display.axes_[0].get_xlabel().splitlines()
    assert len(lines) == 4 and lines[0].endswith("0042.jpg") and r"\$x^\$" in lines[2]


@pytest.mark.parametrize(
    ("images", "table", "message"),
    [
        ([IMAGE], make_table(2), "1 images, but table has 2 rows"),
        ([], make_table(0), "from 1 to 200 images; got 0"),
        ([IMAGE] * 201, make_table(201), "from 1 to 200 images; got 201"),
        ([IMAGE], make_table(1).drop(columns="is_issue"), r"lacks the columns \['is_issue'\]"),
        ([IMAGE.ravel()], make_table(1), r"images\[0\] has shape \(576,\)"),
    ],
)
def test_invalid_inputs_raise(images, table, message):
    with pytest.raises(ValueError, match=message):
        ContactSheetDisplay(images, table).plot()
