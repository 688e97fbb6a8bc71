import io

import numpy as np
import pytest
from PIL import Image

from input_pipeline import partial_jpeg
from input_pipeline.partial_jpeg import decode_box
from input_pipeline.transforms import Box

pytestmark = pytest.mark.skipif(not partial_jpeg._library(), reason="turbojpeg has no wheel here")


def jpeg(rng, height=70, width=90, mode="RGB", **options):
    picture = Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)).convert(mode)
    picture.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def any_box(rng, height, width):
    top, bottom = sorted(rng.choice(height + 1, 2, replace=False).tolist())
    left, right = sorted(rng.choice(width + 1, 2, replace=False).tolist())
    return Box(left, top, right - left, bottom - top)


@pytest.mark.parametrize("restarts", [0, 3])
@pytest.mark.parametrize("kind", ["4:4:4", "4:2:2", "4:2:0", "grey"])
def test_any_box_has_the_pixels_of_pillows_whole_image(kind, restarts):
    rng = np.random.default_rng(0)
    options = {"mode": "L"} if kind == "grey" else {"subsampling": kind}
    for height, width in rng.integers(32, 100, (25, 2)).tolist():
        data = jpeg(rng, height, width, restart_marker_blocks=restarts, **options)
        whole = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
        corners = [Box(x, y, 1, 1) for x in (0, width - 1) for y in (0, height - 1)]
        for box in (*corners, *(any_box(rng, height, width) for _ in range(20))):
            wanted = whole[box.top : box.top + box.height, box.left : box.left + box.width]
            np.testing.assert_array_equal(decode_box(data, lambda *_, box=box: box), wanted)


def test_all_else_is_left_to_the_whole_decoder():
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[0x0112] = 6
    sound = jpeg(rng)
    tables = sound.index(b"\xff\xdb")
    others = [
        *(jpeg(rng, progressive=True), jpeg(rng, mode="CMYK"), jpeg(rng, exif=exif)),
        *(sound[:-300], sound[:1000] + sound[-2:], b"", b"\x89PNG", b"\xff\xd8\xff\xd9"),
    ]
    for data in others:
        assert decode_box(sound, lambda *_: Box(0, 0, 90, 70)) is not None
        assert decode_box(data, lambda *_: Box(0, 0, 90, 70)) is None
    # It must not borrow the tables that it lacks from the image before it.
    assert decode_box(sound, lambda *_: Box(0, 0, 8, 8)) is not None
    without_tables = sound[:tables] + sound[sound.index(b"\xff\xc0") :]
    assert decode_box(without_tables, lambda *_: Box(0, 0, 8, 8)) is None
