"""Images of more than eight bits, and those that are named for what they are."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from input_pipeline import decode_image
from input_pipeline.check import find_problems
from input_pipeline.depth import range_of, some_values
from input_pipeline.errors import DataError, UnreadableImageError
from input_pipeline.layouts import open_dataset
from input_pipeline.pack import pack
from input_pipeline.pixel_range import find_pixel_range
from tests.datasets import encode, pixels, write

RAMP = np.arange(256).reshape(16, 16)
COLOUR = np.stack([RAMP, RAMP.T, 255 - RAMP], axis=2)


def tiff(values, **options):
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def deep_set(root, *files):
    for n, data in enumerate(files):
        for split in ("train", "val"):
            write(root / split / "ab"[n % 2] / f"{n}.tif", data)
    dataset = open_dataset(root)
    return dataset.with_pixel_range(find_pixel_range(dataset.train))


@pytest.mark.parametrize(
    "data",
    [
        encode(RAMP.astype(np.uint16)),
        encode((16 * RAMP).astype(np.uint16), "TIFF", compression="tiff_lzw"),
        encode((16 * RAMP).astype(np.uint16), "JPEG2000"),
        tiff((RAMP - 128).astype(np.int8)),
        tiff((5 * RAMP - 1000).astype(">i2")),
        tiff((RAMP << 24).astype(np.uint32)),
        tiff((RAMP / 1e6).astype(np.float32)),
        tiff(RAMP - 300.0),
        imagecodecs.png_encode((16 * COLOUR).astype(np.uint16)),
        tiff((16 * COLOUR).astype(np.uint16)),
        tiff(np.float32(COLOUR).transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
        b"P6 16 16 65535\n" + (16 * COLOUR).astype(">u2").tobytes(),
        b"P6 16 16 4095\n" + (16 * COLOUR).astype(">u2").tobytes(),
    ],
    ids=range(13),
)
def test_every_kind_of_deep_image_keeps_its_contrast(tmp_path, data):
    found = deep_set(tmp_path, data, data).val.load(0)[1].astype(int)
    is_grey = (found[..., 0] == found[..., 1]).all()
    np.testing.assert_allclose(found, np.dstack([RAMP] * 3) if is_grey else COLOUR, atol=1)
    assert np.ptp(decode_image(data, None)) > 200  # as a model with no range of its own sees it


def test_one_range_keeps_a_dim_image_dim_whatever_the_outliers(tmp_path):
    dim, bright = np.float32(RAMP), np.float32(4 * RAMP)
    bright[0, :3] = -9999, 1e6, np.nan
    dataset = deep_set(tmp_path, tiff(dim), tiff(bright))
    first, second = (np.median(dataset.val.load(n)[1]) for n in (0, 1))
    assert second - first > 60
    assert first < 64


def test_the_range_comes_from_training_and_stays_with_a_packed_set(tmp_path):
    root = tmp_path / "set"
    deep_set(root, *[encode((16 * RAMP).astype(np.uint16))] * 2)
    write(root / "val/a/9.png", encode((200 * RAMP).astype(np.uint16)))
    dataset = deep_set(root)
    assert dataset.pixel_range == (0, 4080)
    for side in (None, 8):
        pack(dataset, tmp_path / f"packed-{side}", short_side=side)
        packed = open_dataset(tmp_path / f"packed-{side}")
        assert packed.pixel_range == (0, 4080)
        assert packed.train.load(0)[1].mean() == pytest.approx(127.5, abs=1)


def test_images_that_no_one_range_suits_are_named(tmp_path):
    wide = tiff((256 * RAMP).astype(np.uint16))
    with pytest.raises(DataError, match=r"float32 from 0 to 1, but .* uint16 from 0 to 65280"):
        deep_set(tmp_path / "mixed", tiff(np.float32(RAMP / 255)), wide)
    problems = find_problems(deep_set(tmp_path / "dim", tiff(np.uint16(RAMP)), wide), workers=1)
    assert ["a/0.tif spans 0 to 255" in p.message for p in problems if p.kind == "no-contrast"] == [
        True
    ] * 2


def test_the_whole_of_sixteen_bits_gives_the_high_byte():
    values = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    np.testing.assert_array_equal(decode_image(encode(values))[..., 0], values >> 8)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tiff(np.zeros((5, 8, 8), np.uint8), photometric="minisblack"), "stack of 5 pages"),
        (tiff(np.zeros((2, 8, 8), np.uint16), imagej=True), "stack of 2 pages"),
        (tiff(np.ones((8, 8, 5), np.uint8), photometric="minisblack", planarconfig=1), "5 chann"),
        (tiff(np.ones((8, 8, 4), np.uint16)), "4 channels"),
        (bytes(128) + b"DICM" + bytes(99), "DICOM"),
        (bytes(344) + b"n+1\0", "NIfTI"),
        ((png := encode(pixels(0, 64, 64)))[:6000] + bytes(len(png) - 6000), "damaged"),
    ],
    ids=range(7),
)
def test_what_is_not_read_is_named(data, message):
    with pytest.raises(UnreadableImageError, match=message):
        decode_image(data)


def test_a_thumbnail_is_no_second_page():
    with tifffile.TiffWriter(buffer := io.BytesIO()) as file:
        file.write(pixels(0))
        file.write(pixels(0)[::4, ::4], subfiletype=1)
    np.testing.assert_array_equal(decode_image(buffer.getvalue()), pixels(0))


def test_rotation_is_found_in_a_text_chunk_and_in_a_deep_tiff():
    exif, info = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 6
    info.add_text("Raw profile type exif", f"\nexif\n{len(exif.tobytes())}\n{exif.tobytes().hex()}")
    image = pixels(0, 4, 8)
    for data in (
        encode(image, pnginfo=info),
        tiff(np.uint16(image) << 8, extratags=[(274, 3, 1, 6)]),
    ):
        np.testing.assert_array_equal(decode_image(data), np.rot90(image, -1))


def test_what_counts_as_an_outlier():
    rng = np.random.default_rng(0)

    def found(images):
        return range_of([some_values(image) for image in images])

    dark = rng.integers(100, 111, (40, 200, 200), np.uint16)
    dark[:, 7, 7] = 65535
    assert found(dark) == (100, 110)
    dark[:, 20:23, 20:23] = rng.integers(1000, 4001, (40, 3, 3))  # a spot is the signal
    assert found(dark)[1] == dark[:, 20:23].max()
    ten_bits = rng.integers(0, 1024, (40, 32, 32), np.uint16)
    ten_bits[0] *= 64
    assert 1023 <= found(ten_bits)[1] < 1300
    floats = 1e6 + rng.random((4, 32, 32))
    floats[:, :2], floats[:, 2:4] = -9999, -32768
    assert found(floats) == pytest.approx((1e6, 1e6 + 1), abs=0.01)
