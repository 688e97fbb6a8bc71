import dataclasses

import numpy as np
import pytest
from PIL import Image, ImageOps
from sklearn.utils.class_weight import compute_sample_weight

from input_pipeline.layouts import open_dataset
from input_pipeline.loader import Loader, LoaderSettings
from input_pipeline.randomness import weighted_order
from input_pipeline.targets import LossWeights, TargetScale, sampling_weights
from input_pipeline.transforms import Centre
from tests.datasets import pixels


@pytest.mark.parametrize("seed", range(5))
def test_loss_weights_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    classes = rng.choice([0, 1, 3], 50, p=[0.8, 0.15, 0.05])
    labels = np.float32(rng.random((50, 4)) < [0, 0.1, 0.6, 1])
    expected = [compute_sample_weight("balanced", column) for column in (classes, *labels.T)]
    found = [LossWeights(classes).of(classes), *LossWeights(labels).of(labels).T]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_sampling_draws_each_class_equally_and_its_images_evenly(seed):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(3), rng.integers(1, [200, 20, 4]))
    first, second = (weighted_order(seed, epoch, sampling_weights(labels)) for epoch in (0, 1))
    due = len(labels) / 3 / np.bincount(labels)[labels]
    assert np.abs(np.bincount(first, minlength=len(labels)) - due).max() < 1
    assert not np.array_equal(first, second)


def test_sampling_takes_a_label_and_then_one_of_its_images():
    labels = np.float32([[1, 0, 0], [1, 1, 0], [1, 0, 0], [0, 0, 0], [0, 0, 0]])
    np.testing.assert_allclose(sampling_weights(labels), [1 / 3, 4 / 3, 1 / 3, 1 / 2, 1 / 2])


def test_a_sampled_batch_follows_from_seed_and_step_in_every_process(small_set):
    dataset = open_dataset(small_set)
    dataset = dataclasses.replace(dataset, train=dataset.train.select(np.r_[:14, 14, 28, 29]))
    whole, half = (
        Loader(dataset, LoaderSettings(4, 16, balance="sampling", rows=rows))
        for rows in (None, (2, 4))
    )
    images, labels = whole.train_window(0, 40)
    np.testing.assert_allclose(np.bincount(labels.ravel()) / labels.size, 1 / 3, atol=0.06)
    np.testing.assert_array_equal(half.train_window(29).images[0], images[29, 2:])


def test_targets_of_any_scale_are_standardised_alike():
    plain = np.random.default_rng(0).standard_normal((1000, 1))
    values = np.float32(plain * [1e-20, 1e30, 1, 0] + [0, 0, 2000, 0.1])
    standardised = (scale := TargetScale.of(values)).standardised(values)
    expected = (plain - plain.mean()) / plain.std() * [1, 1, 1, 0]
    np.testing.assert_allclose(standardised, expected, atol=1e-3)
    np.testing.assert_allclose(scale.in_units(standardised), values, rtol=1e-4)


@pytest.mark.parametrize("shape", [(20, 80), (96, 24), (32, 32), (7, 7)])
def test_the_whole_image_is_kept_as_pillow_keeps_it(shape):
    picture, how = Image.fromarray(image := pixels(0, *shape)), Image.Resampling.BILINEAR
    wanted = {
        "squash": picture.resize((16, 16), how),
        "letterbox": ImageOps.pad(picture, (16, 16), how),
    }
    for crop, expected in wanted.items():
        np.testing.assert_allclose(Centre.of(crop, 16).pixels(image), np.int32(expected), atol=1)
    assert Centre.of("letterbox", 16).pixels(pixels(0, 1, 500)).any()
