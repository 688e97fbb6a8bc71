"""Small data sets on disk."""

import io

import numpy as np
from PIL import Image

WNIDS = ("n01443537", "n02124075", "n03444034")


def pixels(seed, height=16, width=16):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encode(image, kind="PNG", **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        buffer, kind, **options
    )
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_class_folders(root, classes=("ant", "bee", "cat"), **counts):
    """Lossless noise, in which the colour channel of the image's class is brighter."""
    seeds = iter(range(10**6))
    for split, count in counts.items():
        for label, name in enumerate(classes):
            for number in range(count):
                image = pixels(next(seeds)) // 2
                image[..., label % 3] += 100
                write(root / split / name / f"{number}.png", encode(image))
    return root


def write_tiny_imagenet(root):
    """The layout of the zip. Returns the class of each validation image."""
    jpeg = encode(pixels(0), "JPEG")
    write(root / "wnids.txt", "\n".join(reversed(WNIDS)))
    for wnid in WNIDS:
        write(root / "train" / wnid / f"{wnid}_boxes.txt", "")
        for number in range(2):
            write(root / "train" / wnid / "images" / f"{wnid}_{number}.JPEG", jpeg)
    truth = {
        f"val_{number}.JPEG": WNIDS[number * number % 5 % 3 - number % 2] for number in range(12)
    }
    for name in truth:
        write(root / "val" / "images" / name, jpeg)
    write(root / "test" / "images" / "test_0.JPEG", jpeg)
    lines = [f"{name}\t{wnid}\t0\t1\t62\t63\n" for name, wnid in truth.items()]
    write(root / "val" / "val_annotations.txt", "".join(lines))
    return truth


def snapshot(root):
    return {path: path.stat().st_mtime_ns for path in root.rglob("*")}


def classes_by_name(dataset, split):
    names = [name.rpartition("/")[2] for name in split.records.names]
    assert len(set(names)) == len(names)
    return dict(zip(names, (dataset.classes[label] for label in split.labels), strict=True))
