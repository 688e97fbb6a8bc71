import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from resnet_jax.config import AugmentConfig
from resnet_jax.gpu.devices import DATA_AXIS, data_mesh
from resnet_jax.training.augment import Augmented, augment
from resnet_jax.training.objective import normalize_images
from resnet_jax.training.trivial_augment import BINS, OPERATIONS, trivial_augment
from tests.datasets import pixels

IMAGES = np.stack([pixels(seed, 20, 20) for seed in range(6)])
LABELS = np.arange(6, dtype=np.int32)
PLAIN = np.asarray(normalize_images(IMAGES))


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_trivial_operation_matches_torchvision(torch, name):
    from torchvision.transforms import InterpolationMode, TrivialAugmentWide, autoaugment

    space = TrivialAugmentWide()._augmentation_space(BINS)
    assert tuple(space) == OPERATIONS
    (magnitudes, signed), image = space[name], pixels(0, 48, 48) // 2 + 40
    for strength, sign in ((1, 1), (7, -1), (19, 1), (BINS - 2, -1)):
        draws = [(OPERATIONS.index(name) + 0.5) / 14, (strength + 0.5) / BINS, sign > 0]
        ours = jax.jit(trivial_augment)(image[None], np.float32([draws]))[0]
        magnitude = float(magnitudes[strength]) * (sign if signed else 1) if magnitudes.ndim else 0
        tensor = torch.tensor(image).permute(2, 0, 1)
        theirs = autoaugment._apply_op(tensor, name, magnitude, InterpolationMode.NEAREST, None)
        wrong = np.abs(np.asarray(ours, int) - theirs.permute(1, 2, 0).numpy()) > 1
        assert wrong.mean() < 0.01, (strength, sign)  # a source pixel may lie exactly between two


def augmenter(config, devices=1, seed=0):
    whole, split = PartitionSpec(), PartitionSpec(DATA_AXIS)
    sharded = jax.shard_map(
        lambda *arguments: augment(config, seed, *arguments),
        mesh=data_mesh(6, devices),
        in_specs=(whole, split, split),
        out_specs=Augmented(split, split, whole),
        check_vma=False,
    )
    compiled = jax.jit(sharded)
    return lambda step: jax.device_get(compiled(np.int32(step), IMAGES, LABELS))


def test_augmentation_depends_on_seed_and_step_but_not_on_the_devices():
    config = AugmentConfig(trivial=True, erase=0.5, mixup=0.4, cutmix=1.0)
    one, two, other = augmenter(config), augmenter(config, 2), augmenter(config, seed=2**32 - 1)
    for step in range(6):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), one(step), two(step))
    assert not np.allclose(one(0).images, one(1).images)
    assert not np.allclose(one(0).images, other(0).images)


def test_mixup_blends_with_the_image_before_by_a_beta_share():
    batches = list(map(augmenter(AugmentConfig(mixup=0.5)), range(400)))
    images, partners, share = batches[0]
    assert partners.tolist() == [5, 0, 1, 2, 3, 4]
    np.testing.assert_allclose(images, (1 - share) * PLAIN + share * PLAIN[partners], atol=1e-5)
    assert np.var([batch.partner_share for batch in batches]) == pytest.approx(1 / 8, rel=0.15)


def test_cutmix_shares_the_target_by_the_area_pasted():
    for images, partners, share in map(augmenter(AugmentConfig(cutmix=1.0)), range(20)):
        own, pasted = (
            np.isclose(images, x, atol=1e-5).all(axis=-1) for x in (PLAIN, PLAIN[partners])
        )
        assert (own ^ pasted).all()
        assert pasted.mean() == pytest.approx(share)


def test_erasing_blanks_one_rectangle_at_the_stated_rate():
    run = augmenter(AugmentConfig(erase=0.25))
    masks = np.concatenate([(run(step).images == 0).all(axis=-1) for step in range(150)])
    erased = [mask for mask in masks if mask.any()]
    assert len(erased) / len(masks) == pytest.approx(0.25, abs=0.05)
    assert all(mask.sum() == mask.any(axis=0).sum() * mask.any(axis=1).sum() for mask in erased)
    assert np.mean(erased) == pytest.approx((0.02 + 0.33) / 2, abs=0.025)
