import io
from dataclasses import dataclass, field

import numpy as np
import pytest
from duplicates import add_defect, compute_merged_fraction, draw_radiograph, load_photos, load_with_copies
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter

from skdd._config.run_spec import InputSpec
from skdd._data.sample_source import ArraySource, to_sample_source
from skdd._selection.duplicates import find_near_duplicates


def make_textures(count, size_pixels=48, channel_count=3):
    values = np.random.default_rng(0).normal(0, 1, (count, size_pixels, size_pixels, 1))
    values = gaussian_filter(values, (0, size_pixels / 12, size_pixels / 12, 0))
    return convert_to_uint8(128 + 35 * values / values.std() + np.linspace(-10, 10, channel_count))


def convert_to_uint8(images):
    return np.rint(np.clip(images, 0, 255)).astype(np.uint8)


def make_copy(image, scale=0.5, file_format="JPEG", quality=50):
    original = Image.fromarray(image)
    original.resize([round(scale * length) for length in original.size]).save(
        buffer := io.BytesIO(), file_format, quality=quality
    )
    return np.asarray(Image.open(buffer).resize(original.size))


def find_ids(*arrays, inputs=None):
    return find_near_duplicates(list(map(to_sample_source, arrays)), inputs or InputSpec(arrays[0].shape[1:], True))


@pytest.mark.parametrize(("scale", "file_format"), [(0.25, "PNG"), (2, "PNG"), (1, "JPEG"), (1, "WebP"), (0.5, "JPEG")])
def test_copies_in_either_source_get_the_id_of_their_original(scale, file_format):
    X = make_textures(40)
    copies = np.stack([make_copy(image, scale, file_format) for image in X[:10]])
    assert find_ids(np.r_[X, copies[:5]], copies[5:]).tolist() == [*range(40), *range(10)]


def test_many_copies_of_one_image_form_one_group():
    X = make_textures(20)
    copies = [make_copy(X[3], quality=quality) for quality in range(50, 90, 2)]
    assert find_ids(np.r_[X, copies, X[[3] * 100]]).tolist() == [*range(20), *[3] * 120]


def test_sources_may_differ_in_size_channels_and_dtype():
    X = make_textures(20, channel_count=1)
    copies = np.stack([Image.fromarray(image[..., 0]).convert("RGB").resize((80, 80)) for image in X[:4]])
    assert find_ids(X, (copies / 255).astype(np.float32)).tolist() == [*range(20), *range(4)]


@pytest.mark.parametrize("channel_count", [1, 2, 13])
def test_standardized_images_with_any_channel_count(channel_count):
    X = make_textures(20, channel_count=channel_count).astype(np.float32) * 10 - 1000
    X = np.r_[X, X[:4] + np.random.default_rng(1).normal(0, 20, X[:4].shape).astype(np.float32)]
    assert find_ids(X, inputs=InputSpec(X.shape[1:], False, X.min(), X.max())).tolist() == [*range(20), *range(4)]


def test_rows_and_tiny_images_must_be_identical():
    X = make_textures(20, size_pixels=8)
    X = np.r_[X, X[:2], X[:2] ^ 1]
    expected = [*range(20), 0, 1, 20, 21]
    assert find_ids(X).tolist() == expected
    assert find_ids(X[:20], X[20:] / np.float32(255)).tolist() == expected
    assert find_ids(X.reshape(len(X), -1).astype(np.float32)).tolist() == expected


def test_images_that_differ_only_in_color_are_distinct():
    X = make_textures(20)
    # This change leaves the brightness as it is.
    assert len(set(find_ids(X, convert_to_uint8(X + np.array([45, -23, 0]))))) == 40


def test_tiles_that_differ_in_a_small_defect_are_distinct():
    rng = np.random.default_rng(1)
    tiles = [add_defect(tile, rng) for tile in make_textures(10, 128, 1) for _ in range(3)]
    assert len(set(find_ids(convert_to_uint8(tiles)))) == 30


@pytest.mark.parametrize("other_count", [0, 40])
def test_small_set_of_similar_images_is_distinct(other_count):
    rng = np.random.default_rng(1)
    similar_images = convert_to_uint8([draw_radiograph(rng) for _ in range(20)])[..., None]
    X = np.r_[similar_images, make_textures(40, 128, 1)[:other_count]]
    assert len(set(find_ids(X))) == len(X)


def test_noisy_blank_images_among_photos_are_distinct():
    blank_images = convert_to_uint8(np.random.default_rng(1).normal(250, 2, (3, 48, 48, 3)))
    assert len(set(find_ids(make_textures(20), blank_images))) == 23


def test_frames_of_a_slow_pan_are_not_chained():
    panorama = make_textures(1, 256)[0]
    assert len(set(find_ids(np.stack([panorama[:64, start : start + 64] for start in range(190)])))) > 180


@dataclass(frozen=True, eq=False)
class RecordingSource(ArraySource):
    read_counts: list = field(default_factory=list)

    def take(self, indices):
        self.read_counts.append(len(indices))
        return super().take(indices)


def test_large_set_is_read_in_chunks_and_searched_approximately():
    X = make_textures(3000, size_pixels=24)
    source = RecordingSource(np.r_[X, [make_copy(image, 1) for image in X[:200]]])
    sample_ids = find_near_duplicates([source], InputSpec(X.shape[1:], True))
    assert sample_ids[:3000].tolist() == list(range(3000)) and np.mean(sample_ids[3000:] == range(200)) > 0.98
    assert max(source.read_counts) < len(source) / 2 and sum(source.read_counts) <= len(source) + 400


@settings(max_examples=25)
@given(st.lists(st.integers(0, 11), min_size=1, max_size=30), st.integers(0, 30))
def test_ids_follow_first_occurrence_across_sources(indices, split_index):
    X = make_textures(12, size_pixels=16)[indices]
    first_occurrences = list(dict.fromkeys(indices))
    assert find_ids(*np.split(X, [split_index])).tolist() == [first_occurrences.index(index) for index in indices]


@pytest.mark.usefixtures("reference")
def test_copies_of_real_photos_are_grouped():
    photos = load_photos("ants_bees", is_tuning=False)[:80]
    X, inputs, kinds = load_with_copies(photos, 96, np.random.default_rng(0))
    original_ids, copy_ids = np.split(find_ids(X, inputs=inputs), [len(photos)])
    assert np.mean(copy_ids == original_ids[: len(kinds)]) >= 0.95 and compute_merged_fraction(original_ids) <= 0.01
