"""Orientation, alpha and polarity in every format, photos from phones, and unreadable files."""

import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from skdd.datasets import decode_images, load_image_folder, read_image

ORIENTATION = ExifTags.Base.Orientation


def make_samples(band_count, dtype=np.uint8, seed=0):
    levels = np.random.default_rng(seed).integers(256, size=(6, 10, band_count))
    return (levels * (get_max_value(dtype) / 255)).astype(dtype)


def get_max_value(dtype):
    return 1 if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max


def make_exif(orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return exif


def write_png(path, samples, **extra_chunks):
    """Pillow cannot write 16-bit color."""
    height, width, band_count = samples.shape
    rows = b"".join(b"\0" + row.astype(samples.dtype.newbyteorder(">")).tobytes() for row in samples)
    header = struct.pack(">IIBB3x", width, height, 8 * samples.itemsize, (0, 4, 2, 6)[band_count - 1])
    content = b"\x89PNG\r\n\x1a\n"
    for name, data in {"IHDR": header, **extra_chunks, "IDAT": zlib.compress(rows), "IEND": b""}.items():
        content += struct.pack(">I", len(data)) + name.encode() + data + zlib.crc32(name.encode() + data).to_bytes(4)
    path.write_bytes(content)


def render_with_pillow(rgb, alpha, orientation):
    image = Image.fromarray(np.dstack([np.broadcast_to(rgb, (*rgb.shape[:2], 3)), alpha]))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    image.info["exif"] = make_exif(orientation).tobytes()
    return np.asarray(ImageOps.exif_transpose(image))


@settings(max_examples=150)
@given(
    layout=st.sampled_from(["png", "tiff", "planar tiff", "big-endian tiff", "inverted tiff"]),
    dtype=st.sampled_from([np.uint8, np.uint16, np.float32]),
    color_count=st.sampled_from([1, 3]),
    alpha_kind=st.sampled_from([None, "unassalpha", "assocalpha"]),
    orientation=st.integers(1, 8),
)
def test_every_bit_depth_renders_like_pillow(layout, dtype, color_count, alpha_kind, orientation, tmp_path):
    dtype = np.uint16 if layout == "png" and dtype == np.float32 else dtype
    color_count = 1 if layout == "inverted tiff" else color_count
    colors, max_value = make_samples(color_count), get_max_value(dtype)
    alpha = make_samples(1, seed=1) if alpha_kind else np.full((6, 10, 1), 255, np.uint8)
    samples = 1 - colors / 255 if layout == "inverted tiff" else colors / 255
    if alpha_kind:
        is_premultiplied = alpha_kind == "assocalpha" and layout != "png"
        samples = np.dstack([samples * (alpha / 255 if is_premultiplied else 1), alpha / 255])
    samples = (samples * max_value + 0.5 * (max_value > 1)).astype(dtype)
    # The extension does not select the decoder.
    path = tmp_path / "image.jpg"
    if layout == "png":
        write_png(path, samples, eXIf=make_exif(orientation).tobytes()[6:])
    else:
        is_planar = layout == "planar tiff" and samples.shape[2] > 1
        tifffile.imwrite(
            path,
            np.moveaxis(samples, 2, 0) if is_planar else samples.squeeze(),
            photometric="miniswhite" if layout == "inverted tiff" else "rgb" if color_count == 3 else "minisblack",
            planarconfig="separate" if is_planar else "contig" if samples.shape[2] > 1 else None,
            byteorder=">" if layout == "big-endian tiff" else "<",
            extrasamples=[alpha_kind] if alpha_kind else None,
            extratags=[(ORIENTATION, "H", 1, orientation, True)],
        )
    pixels, expected = read_image(path), render_with_pillow(colors, alpha, orientation)
    assert pixels.dtype == dtype and pixels.shape[:2] == expected.shape[:2]
    assert np.abs(pixels * (255 / max_value) - expected).max() <= 1.01


def test_8_bit_compositing_equals_pillow():
    gray, alpha = np.indices((256, 256, 1), np.uint8)[:2]
    image = Image.fromarray(np.dstack([gray, alpha]))
    np.testing.assert_array_equal(read_image(image), render_with_pillow(gray, alpha, 1))


@pytest.mark.parametrize("band_count", [1, 3])
def test_16_bit_png_keeps_its_low_bytes_and_applies_its_color_key(band_count, tmp_path):
    samples = np.random.default_rng(0).integers(2**16, size=(6, 10, band_count), dtype=np.uint16)
    write_png(tmp_path / "image.png", samples, tRNS=samples[2, 3].astype(">u2").tobytes())
    samples[2, 3] = 2**16 - 1
    np.testing.assert_array_equal(read_image(tmp_path / "image.png"), samples, strict=True)


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (np.int8(-7), {}, [-7]),
        (np.float16(0.25), {}, [0.25]),
        (np.uint16(95), {"bitspersample": 12, "photometric": "miniswhite"}, [4000]),
        (np.uint16([0, 65535, 0, 13107]), {"photometric": "separated"}, [52428, 0, 52428]),
        (np.uint8([1, 2, 3]), {"photometric": "rgb", "compression": "zstd"}, [1, 2, 3]),
    ],
    ids=["int8", "float16", "12-bit", "cmyk", "zstd"],
)
def test_tiff_sample_formats_are_decoded(samples, options, expected, tmp_path):
    tifffile.imwrite(tmp_path / "image.tif", np.full((6, 10, *samples.shape), samples), **options)
    assert read_image(tmp_path / "image.tif")[0, 0].tolist() == expected


@pytest.mark.parametrize(
    ("entries", "expected_shape"),
    [
        ([(ORIENTATION, 3, 1, b"\x08\0\0\0"), (ExifTags.Base.YResolution, 2, 4, b"300\0")], (10, 6)),
        ([(ORIENTATION, 2, 2, b"6\0\0\0")], (10, 6)),
        ([(ORIENTATION, 1, 1, b"\x06\0\0\0")], (10, 6)),
        ([(ORIENTATION, 2, 3, b"up\0\0")], (6, 10)),
        (None, (6, 10)),
    ],
    ids=["other tag", "text", "byte", "invalid", "no header"],
)
@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.webp"])
def test_image_with_malformed_exif_is_decoded(name, entries, expected_shape, tmp_path):
    exif = b"not a TIFF header"
    if entries:
        exif = b"II*\0" + struct.pack("<IH", 8, len(entries))
        exif += b"".join(struct.pack("<HHI4s", *entry) for entry in entries) + bytes(4)
    Image.new("RGB", (10, 6)).save(tmp_path / name, exif=b"Exif\0\0" + exif)
    assert read_image(tmp_path / name).shape[:2] == expected_shape


def test_200_megapixel_photo_is_decoded_at_a_reduced_scale(tmp_path):
    thumbnail = io.BytesIO()
    Image.new("L", (8, 8)).save(thumbnail, "JPEG")
    photo = Image.new("L", (16384, 12288), 40)
    photo.paste(200, (0, 0, 8192, 12288))
    # The frame header of an embedded thumbnail precedes the photo's.
    photo.save(tmp_path / "photo.jpg", exif=make_exif(6).tobytes() + thumbnail.getvalue())
    pillow_limit = Image.MAX_IMAGE_PIXELS
    assert load_image_folder(tmp_path, 16)[0][0, [0, -1], 8, 0].tolist() == [200, 40]
    assert decode_images([tmp_path / "photo.jpg"], lambda pixels: pixels)[0][1].shape == (1, 4096, 3072, 3)
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


def test_image_over_the_pixel_limit_raises_before_decoding(tmp_path):
    write_png(tmp_path / "huge.png", make_samples(1), IHDR=struct.pack(">IIBB3x", 50_000, 50_000, 8, 0))
    with pytest.raises(ValueError, match=r"huge\.png.*limit is 300,000,000"):
        read_image(tmp_path / "huge.png")


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_heic_is_rotated_once(orientation, tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    colors = np.kron(make_samples(1)[:2, :3], np.ones((32, 32, 3), np.uint8))
    image = Image.fromarray(colors)
    pillow_heif.from_pillow(image).save(tmp_path / "IMG_1.HEIC", quality=95, exif=make_exif(orientation).tobytes())
    expected = render_with_pillow(colors, np.full((64, 96), 255, np.uint8), orientation)
    assert np.abs(load_image_folder(tmp_path)[0][0] - expected.astype(int)).mean() < 2
    assert "HEIF" not in Image.OPEN


def test_missing_optional_decoder_is_named_only_for_formats_that_need_it(tmp_path):
    Image.fromarray(make_samples(3)).save(tmp_path / "lzw.tif", compression="tiff_lzw")
    Image.fromarray(make_samples(3)).save(tmp_path / "jpeg.tif", compression="jpeg")
    Image.fromarray(make_samples(1, np.uint16)[..., 0]).save(tmp_path / "gray.tif", compression="tiff_lzw")
    write_png(tmp_path / "16_bit.png", make_samples(3, np.uint16))
    tifffile.imwrite(tmp_path / "16_bit.tif", make_samples(3, np.uint16), photometric="rgb", compression="lzw")
    (tmp_path / "photo.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    script = """
import sys
sys.modules["imagecodecs"] = sys.modules["pillow_heif"] = None
from skdd.datasets import read_image
for path in sys.argv[1:]:
    try:
        print(read_image(path).dtype)
    except ValueError as error:
        print(str(error).split("`")[-2])
"""
    paths = [tmp_path / name for name in ("lzw.tif", "jpeg.tif", "gray.tif", "16_bit.png", "16_bit.tif", "photo.heic")]
    output = subprocess.check_output([sys.executable, "-c", script, *paths], text=True, cwd=Path(__file__).parents[2])
    assert output.splitlines() == [
        *["uint8"] * 2,
        *["uint16"] * 2,
        "pip install imagecodecs",
        "pip install pillow-heif",
    ]


def test_unreadable_files_are_named_and_the_others_load(tmp_path):
    for name, dtype in (("a/1.png", np.uint8), ("b/3.png", np.uint16)):
        (tmp_path / name).parent.mkdir()
        write_png(tmp_path / name, make_samples(3, dtype))
    (tmp_path / "a/0.jpg").touch()
    tifffile.imwrite(tmp_path / "b/2.tif", make_samples(3, np.uint16), photometric="rgb", compression="zlib")
    (tmp_path / "b/2.tif").write_bytes((tmp_path / "b/2.tif").read_bytes()[:-50])
    with pytest.warns(UserWarning) as records:
        X, y = load_image_folder(tmp_path)
    assert [name in str(record.message) for name, record in zip(["0.jpg", "2.tif"], records, strict=True)] == [True] * 2
    assert y.tolist() == ["a", "b"] and (make_samples(3) == X).all()
    # Where rows are matched to paths by index, omitting one would misalign the rest.
    with pytest.raises(ValueError, match=r"0\.jpg cannot be read"):
        load_image_folder(tmp_path / "a")
    with pytest.raises(ValueError, match=r"(?s)2 images.*0\.jpg.*2\.tif"):
        decode_images(sorted(tmp_path.glob("*/*")), None)
