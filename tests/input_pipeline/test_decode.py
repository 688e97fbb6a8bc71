import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from input_pipeline import decode_image, transforms
from input_pipeline.errors import UnreadableImageError
from input_pipeline.resizing import resize
from tests.datasets import encode, pixels

COLOUR = (200, 30, 90)


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("CMYK", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("P", "PNG", {}),
        ("RGBA", "PNG", {}),
        ("RGB", "WEBP", {"lossless": True}),
        ("P", "GIF", {}),
        ("RGB", "TIFF", {}),
        ("RGB", "BMP", {}),
    ],
)
def test_colour_survives(mode, kind, options):
    image = Image.new("RGB", (9, 5), COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)
    decoded = decode_image(encode(image, kind, **options))
    assert decoded.dtype == np.uint8
    np.testing.assert_allclose(decoded, np.full((5, 9, 3), COLOUR), atol=3)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled(kind):
    ramp = np.array([[0, 257, 257 * 128, 65535]], np.uint16)
    assert decode_image(encode(ramp, kind))[0].tolist() == [[n] * 3 for n in (0, 1, 128, 255)]


def test_transparency_lies_over_white():
    rgba = np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [0, 100, 0, 51]]], np.uint8)
    assert decode_image(encode(rgba))[0].tolist() == [[255] * 3, [0] * 3, [204, 224, 204]]
    assert decode_image(encode(Image.new("P", (1, 1)), transparency=0)).min() == 255


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "JPEG"), ("CMYK", "JPEG"), ("L", "PNG"), ("RGB", "WEBP"), ("RGB", "TIFF")],
)
def test_exif_rotation_is_applied_on_every_path(mode, kind, orientation):
    grey = np.kron(np.array([[0, 50, 100], [150, 200, 250]], np.uint8), np.ones((8, 8), np.uint8))
    image, exif = Image.fromarray(grey).convert(mode), Image.Exif()
    exif[0x0112] = image.getexif()[0x0112] = orientation
    decoded = decode_image(encode(image, kind, exif=exif, lossless=True))
    np.testing.assert_allclose(decoded, ImageOps.exif_transpose(image).convert("RGB"), atol=3)


def test_half_a_jpeg_is_refused_even_with_an_end_marker():
    whole = encode(pixels(0, 64, 64), "JPEG")
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_image(whole[: len(whole) // 2] + b"\xff\xd9")


def test_damaged_exif_is_ignored():
    rng, exif = random.Random(0), Image.Exif()
    exif[0x0112] = 1
    plain = decode_image(encode(pixels(0, 8, 16), "JPEG"))
    for length in range(7, 28):
        block = exif.tobytes()[:length] + rng.randbytes(rng.randrange(3)).replace(b"\0", b"\xff")
        decoded = decode_image(encode(pixels(0, 8, 16), "JPEG", exif=block))
        np.testing.assert_array_equal(decoded, plain)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_damage_gives_pixels_or_our_error_and_a_cut_always_the_error(kind):
    rng, whole = random.Random(0), encode(pixels(0, 24, 24), kind)
    for length in range(0, len(whole) * 3 // 4, 37):
        with pytest.raises(UnreadableImageError):
            decode_image(whole[:length])
    for _ in range(300):
        data = bytearray(whole)
        data[rng.randrange(min(len(data), 200))] = rng.randrange(256)
        try:
            assert decode_image(bytes(data)).shape[2] == 3
        except UnreadableImageError:
            continue


@pytest.mark.parametrize("side", [9000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    jpeg, png = encode(pixels(0), "JPEG"), encode(pixels(0))
    at = jpeg.index(b"\xff\xc0") + 5
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    for data in (
        jpeg[:at] + struct.pack(">HH", side, side) + jpeg[at + 4 :],
        png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:],
    ):
        with pytest.raises(UnreadableImageError, match="limit of 80,000,000 pixels"):
            decode_image(data)


@pytest.mark.parametrize("on_arm", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_crops_have_torchvisions_pixels(torch, monkeypatch, seed, on_arm):
    from torchvision.transforms import functional

    if on_arm:
        monkeypatch.setattr("input_pipeline.resizing.simd", None)
    rng = random.Random(seed)
    image, size = pixels(seed, rng.randint(1, 300), rng.randint(1, 300)), rng.randint(8, 64)
    source, side = Image.fromarray(image), size + rng.randrange(9)
    box = transforms.random_resized_box(*image.shape[:2], [rng.random() for _ in range(22)])
    expected = functional.resized_crop(source, box.top, box.left, box.height, box.width, [size] * 2)
    np.testing.assert_allclose(
        resize(transforms.cropped(image, lambda *_: box), size, size).astype(int), expected, atol=2
    )
    expected = functional.center_crop(functional.resize(source, side), size)
    np.testing.assert_allclose(
        transforms.centre_crop(image, size, side).astype(int), expected, atol=2
    )


@pytest.mark.parametrize(("height", "width"), [(375, 500), (40, 900)])
def test_random_boxes_have_torchvisions_distribution(torch, height, width):
    from torchvision.transforms import RandomResizedCrop

    torch.manual_seed(0)
    image, draws = Image.new("L", (width, height)), np.random.default_rng(0).random((3000, 22))
    theirs = [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in draws]
    ours = np.array([transforms.random_resized_box(height, width, row) for row in draws.tolist()])
    assert (ours[:, :2] >= 0).all()
    assert (ours[:, :2] + ours[:, 2:] <= (width, height)).all()
    for moment in (np.mean, np.std):
        expected = moment(theirs, axis=0)
        np.testing.assert_allclose(
            moment(ours, axis=0)[[1, 0, 3, 2]], expected, rtol=0.08, atol=0.5
        )


def test_pad_and_crop_reaches_every_shift():
    image = pixels(0, 6, 6)
    shifts = [(top, left) for top in range(5) for left in range(5)]
    shifted = transforms.pad_and_crop(np.stack([image] * 25), 2, (np.array(shifts) + 0.99) / 5)
    padded = ImageOps.expand(Image.fromarray(image), 2)
    expected = [padded.crop((left, top, left + 6, top + 6)) for top, left in shifts]
    np.testing.assert_array_equal(shifted, np.stack(expected))
