"""Loading images of mixed formats, sizes and bit depths."""

import unicodedata

import numpy as np
import pytest
import tifffile
from helpers import make_classifier
from imagecodecs import png_encode
from PIL import Image

from skdd.datasets import load_image_folder


def make_image(size=(40, 24)):
    """Return a gray image, which every mode can represent, that is dark on the left and light on the right."""
    image = Image.new("RGB", size, (51, 51, 51))
    image.paste((204, 204, 204), (size[0] // 2, 0, *size))
    return image


def test_every_file_format_gives_the_same_image(tmp_path):
    directory = tmp_path / unicodedata.normalize("NFD", "café")
    (directory / "more").mkdir(parents=True)
    make_image().save(directory / "rgb.png")
    make_image((400, 240)).save(directory / "LARGE.JPG", quality=95)
    make_image().convert("L").save(directory / "gray.bmp")
    make_image().convert("P").save(directory / "palette.gif")
    make_image().convert("CMYK").save(directory / "more" / "ünï.jpeg", quality=95)
    Image.fromarray(np.asarray(make_image().convert("L")).astype(np.uint16) * 257).save(directory / "16_bit.png")
    make_image().convert("RGBA").save(directory / "alpha.webp", lossless=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    make_image().rotate(90, expand=True).save(directory / "rotated.jpg", exif=exif, quality=95)
    for ignored_name in (".DS_Store", "._rgb.png", "Thumbs.db", "notes.txt", ".ipynb_checkpoints/rgb.png"):
        for parent in (directory, tmp_path, tmp_path / "__MACOSX"):
            (parent / ignored_name).parent.mkdir(parents=True, exist_ok=True)
            (parent / ignored_name).write_text("not an image")

    X, y = load_image_folder(tmp_path, size=(12, 16))
    assert X.shape == (8, 12, 16, 3) and X.dtype == np.uint8 and y.tolist() == ["café"] * 8
    assert np.abs(X[:, :, :5] - 51.0).max() <= 3 and np.abs(X[:, :, -5:] - 204.0).max() <= 3
    with pytest.raises(ValueError, match=r"differ in size.*Pass size"):
        load_image_folder(tmp_path)


def test_transparency_is_composited_over_white(tmp_path):
    (tmp_path / "a").mkdir()
    Image.new("RGBA", (8, 8), (9, 9, 9, 0)).save(tmp_path / "a" / "clear.png")
    assert (load_image_folder(tmp_path)[0] == 255).all()


def test_invalid_directories_sizes_and_files_raise(tmp_path):
    with pytest.raises(ValueError, match="no subdirectory with images"):
        load_image_folder(tmp_path)
    (tmp_path / "train").mkdir()
    make_image((300, 300)).save(tmp_path / "train" / "truncated.jpg")
    with pytest.raises(ValueError, match="splits, not classes"):
        load_image_folder(tmp_path)
    path = (tmp_path / "train").rename(tmp_path / "cats") / "truncated.jpg"
    with pytest.raises(ValueError, match="exceed the limit"):
        load_image_folder(tmp_path, size=10**6)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(ValueError, match=r"truncated\.jpg cannot be read"):
        load_image_folder(tmp_path, size=8)


HIGH_BIT_DEPTH_WRITERS = {
    "gray.png": (1, lambda path, x: Image.fromarray(x[..., 0]).save(path)),
    "gray.tif": (1, lambda path, x: tifffile.imwrite(path, x[..., 0], byteorder=">")),
    "color.png": (3, lambda path, x: path.write_bytes(png_encode(x))),
    "color.tif": (3, lambda path, x: tifffile.imwrite(path, x, photometric="rgb", compression="lzw")),
    "bands.TIFF": (13, lambda path, x: tifffile.imwrite(path, x, photometric="minisblack", planarconfig="contig")),
    "pages.tif": (5, lambda path, x: tifffile.imwrite(path, np.moveaxis(x, 2, 0), photometric="minisblack")),
}


@pytest.mark.parametrize("name", HIGH_BIT_DEPTH_WRITERS)
def test_16_bit_and_multispectral_files_are_read_losslessly(name, tmp_path):
    band_count, write = HIGH_BIT_DEPTH_WRITERS[name]
    x = np.random.default_rng(0).integers(4096, size=(10, 16, band_count), dtype=np.uint16)
    write(tmp_path / name, x)
    X, _ = load_image_folder(tmp_path)
    np.testing.assert_array_equal(X[0], np.broadcast_to(x, (10, 16, max(3, band_count))), strict=True)
    smaller = load_image_folder(tmp_path, size=(5, 8))[0]
    assert smaller.dtype == np.uint16 and smaller.mean() == pytest.approx(x.mean(), rel=0.02)
    model = make_classifier(epochs=0).fit([tmp_path / name] * 2, [0, 1])
    assert model.normalize_[0] == pytest.approx(x.mean((0, 1)) / 4095)


def test_unspecified_fourth_band_is_not_alpha(tmp_path):
    x = np.random.default_rng(0).integers(256, size=(8, 8, 4), dtype=np.uint8)
    tifffile.imwrite(tmp_path / "infrared.tif", x, photometric="rgb", extrasamples=["unspecified"])
    np.testing.assert_array_equal(load_image_folder(tmp_path)[0][0], x)


def test_images_of_mixed_sizes_are_resized_to_the_model_input():
    images, y = [make_image(), make_image((30, 50)).rotate(180)], [0, 1]
    with pytest.raises(ValueError, match="image_shape"):
        make_classifier().fit(images, y)
    assert make_classifier(image_shape=(8, 8)).fit(images, y).predict([make_image((99, 77))]).shape == (1,)
    library_model = make_classifier("torchvision/mobilenet_v3_small", epochs=0).fit(images, y)
    assert library_model.weights_.about["shape"] == [3, 224, 224] and library_model.predict(
        [make_image((9, 9))]
    ).shape == (1,)
