import random
import shutil
import threading

import numpy as np
import pytest
from PIL import Image

from input_pipeline import decode_image, demo, resources
from input_pipeline.errors import DataError
from input_pipeline.index import Files
from input_pipeline.layouts import open_dataset
from input_pipeline.loader import PADDING, Loader, LoaderSettings
from input_pipeline.randomness import Stream, _mix, uniform
from tests.datasets import write


def loader_of(root, batch_size=8, **settings):
    return Loader(open_dataset(root), LoaderSettings(batch_size, 16, **settings))


def identify(root, split):
    """From an image's bytes, plain or mirrored, to `(file, label, flipped)`."""
    known = {}
    for path in root.glob(f"{split}/*/*.png"):
        image, label = np.asarray(Image.open(path)), "abc".index(path.parent.name[0])
        known |= {image.tobytes(): (path, label, 0), image[:, ::-1].tobytes(): (path, label, 1)}
    return known


@pytest.mark.parametrize("seed", range(6))
def test_an_epoch_shows_each_image_once_with_its_label(small_set, seed):
    batch_size, known = random.Random(seed).randint(1, 42), identify(small_set, "train")
    loader, steps = loader_of(small_set, batch_size, seed=seed), 42 // batch_size
    epochs = []
    for epoch in range(4):
        with loader.train_windows(epoch * steps, (epoch + 1) * steps) as windows:
            batches = [(images[0], labels[0]) for images, labels in windows]
            rows = [
                (known[i.tobytes()], label) for b in batches for i, label in zip(*b, strict=True)
            ]
        assert len({path for (path, _, _), _ in rows}) == len(rows) == steps * batch_size
        assert all(truth == label for (_, truth, _), label in rows)
        epochs.append([(path, flipped) for (path, _, flipped), _ in rows])
    assert [path for path, _ in epochs[0]] != [path for path, _ in epochs[1]]
    assert 0.3 < np.mean([flipped for epoch in epochs for _, flipped in epoch]) < 0.7


@pytest.mark.parametrize("batch_size", [1, 4, 5, 15, 16])
def test_validation_shows_each_image_once_unflipped(small_set, batch_size):
    known = identify(small_set, "val")
    with loader_of(small_set, batch_size).val_batches() as batches:
        rows = [
            (i, label) for b in batches for i, label in zip(*b, strict=True) if label != PADDING
        ]
    expected = sorted(entry for entry in known.values() if not entry[2])
    assert [known[image.tobytes()] for image, _ in rows] == expected
    assert [label for _, label in rows] == [label for _, label, _ in expected]


@pytest.mark.parametrize("crop", ["none", "pad", "resized"])
def test_a_batch_depends_on_seed_and_step_alone(small_set, crop):
    def images(start, window, **settings):
        with loader_of(small_set, crop=crop, **settings).train_windows(
            start, 12, window
        ) as windows:
            return np.concatenate([batch.images for batch in windows])

    expected = images(0, 1, workers=4)
    np.testing.assert_array_equal(images(7, 1, workers=1, cache=False), expected[7:])
    np.testing.assert_array_equal(images(7, 3), expected[6:])
    assert (images(0, 1, seed=1) != expected).any()


@pytest.mark.parametrize(("memory", "reads"), [(2**30, 42), (1000, 126)])
def test_a_set_that_fits_in_memory_is_decoded_once(small_set, monkeypatch, memory, reads):
    read, calls = Files.read, []
    monkeypatch.setattr(Files, "read", lambda *args: calls.append(args) or read(*args))
    monkeypatch.setattr("input_pipeline.loader.usable_memory_bytes", lambda: memory)
    loader = loader_of(small_set, batch_size=7)
    for step in range(18):
        loader.train_window(step)
    assert len(calls) == reads


@pytest.mark.parametrize("workers", [1, 4])
def test_an_unreadable_file_is_named_or_skipped_repeatably(small_set, tmp_path, workers):
    root = shutil.copytree(small_set, tmp_path / "set")
    known = identify(root, "train")
    write(root / "train" / "ant" / "9.png", "")  # the last of its class
    write(root / "val" / "cat" / "0.png", (root / "val" / "cat" / "0.png").read_bytes()[:99])
    threads = set(threading.enumerate())
    with (
        pytest.raises(DataError, match=r"train/ant/9\.png: the file is empty"),
        loader_of(root, 7, workers=workers).train_windows(0, 600) as windows,
    ):
        list(windows)
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()

    loader = loader_of(root, 7, workers=workers, skip_unreadable=True)
    with loader.train_windows(0, 12) as windows, loader.val_batches() as batches:
        images, labels = map(np.concatenate, zip(*windows, strict=True))
        assert sum((batch.labels != PADDING).sum() for batch in batches) == 14
    assert [known[i.tobytes()][1] for batch in images for i in batch] == labels.ravel().tolist()
    again = loader_of(root, 7, cache=False, skip_unreadable=True).train_window(0, 12)
    np.testing.assert_equal(tuple(again), (images, labels))
    assert len(loader.skipped) == 2


def test_real_files_decode_as_in_pillow_greyscale_included(tiny_imagenet_20):
    modes = set()
    for path in (tiny_imagenet_20 / "val" / "images").iterdir():
        with Image.open(path) as image:
            modes.add(image.mode)
            np.testing.assert_array_equal(decode_image(path.read_bytes()), image.convert("RGB"))
    assert modes == {"L", "RGB"}


def test_random_numbers_are_splitmix64_and_uniform():
    assert _mix(np.zeros(1, np.uint64))[0] == 0xE220A8397B1DCDAF  # its published first output
    draws = uniform(3, Stream.CROP, np.arange(20_000), 3)
    assert np.abs(np.histogram(draws, 10, (0, 1))[0] / 6000 - 1).max() < 0.05
    others = [draws[:-1], uniform(4, Stream.CROP, np.arange(1, 20_000))]
    correlations = np.corrcoef(np.hstack([draws[1:], *others]).T)
    assert np.abs(correlations - np.eye(7)).max() < 0.03


def test_colour_does_not_solve_the_demo():
    rng = np.random.default_rng(0)
    labels = np.arange(2400) % len(demo.CLASSES)
    images = np.stack([demo.draw(demo.CLASSES[label], rng) for label in labels])
    features = np.stack(
        [np.histogramdd(i.reshape(-1, 3), 4, [(0, 256)] * 3)[0].ravel() for i in images]
    )
    distances = np.linalg.norm(features[2000:, None] - features[:2000], axis=-1)
    assert len(demo.CLASSES) >= 8
    assert (labels[distances.argmin(axis=1)] == labels[2000:]).mean() < 0.25


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/memory.max": "4096"}),
        (
            "2:cpu,cpuacct:/job\n1:memory:/job",
            {
                "cpu,cpuacct/job/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "4096",
            },
        ),
    ],
)
def test_limits_come_from_cgroups_and_slurm(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"cpu.max": "max 100000"}).items():
        write(tmp_path / name, text)
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", write(tmp_path / "membership", membership))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")  # a stray: there is no job
    assert (resources.usable_cpus(), resources.usable_memory_bytes()) == (3, 4096)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert resources.usable_cpus() == 2
