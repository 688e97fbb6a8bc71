"""The batched multibox loss, ours and the peer's, against torchvision's own."""

import types

import jax
import numpy as np

from resnet_jax.baselines.workload import Workload
from resnet_jax.config import Config, override
from resnet_jax.models.ssd import Detections, default_boxes
from resnet_jax.timing import Method
from resnet_jax.training import multibox
from tests.compare import assert_trees_close


def torchvision_loss(torch, logits, offsets, labels, boxes):
    """Through `SSD.forward`, around a head that answers with the given predictions."""
    from torchvision.models.detection.ssd import SSD

    backbone, head = torch.nn.Identity(), torch.nn.Identity()
    head.forward = lambda _: {"cls_logits": logits, "bbox_regression": offsets}
    ssd = SSD(
        backbone, lambda *_: [torch.tensor(default_boxes()).double()] * 3, (1, 1), 4, head=head
    )
    del ssd.transform
    ssd.transform = lambda images, targets: (types.SimpleNamespace(tensors=images), targets)
    targets = [{"labels": n[n > 0], "boxes": b[n > 0]} for n, b in zip(labels, boxes, strict=True)]
    return sum(ssd(torch.zeros(3, 3, 1, 1), targets).values())


def test_both_losses_and_their_gradients_match_torchvision(torch):
    from resnet_jax.baselines import torch_ssd

    config, rng = override(Config(), {"model.name": "ssd300"}), np.random.default_rng(0)
    _, labels, boxes = Workload(config, 4, Method()).synthetic_batch(3)
    labels[0] = 0  # an image with nothing in it
    labels[1, :3], boxes[1, 1] = (1, 2, 3), boxes[1, 0]  # two objects that want one default box
    boxes[1, 2] = (101, 103, 104, 105)  # and one that overlaps none by half
    boxes = np.float64(boxes)
    found = Detections(rng.standard_normal((3, 8732, 4)), rng.standard_normal((3, 8732, 4)))

    def ours(found, boxes, labels):
        classes, offsets = multibox.match(default_boxes(), boxes, labels)
        return multibox.multibox_loss(found, classes, offsets).sum() / (classes > 0).sum()

    def in_torch(loss):
        predictions = [torch.tensor(part, requires_grad=True) for part in found]
        value = loss(*predictions, torch.tensor(labels).long(), torch.tensor(boxes))
        return value.item(), Detections(
            *(g.numpy() for g in torch.autograd.grad(value, predictions))
        )

    expected = in_torch(lambda *arguments: torchvision_loss(torch, *arguments))
    anchors = torch.tensor(default_boxes()).double()
    peer = in_torch(lambda a, b, *rest: torch_ssd.multibox_loss(a, b, anchors, *rest))
    assert_trees_close(peer, expected, 1e-9)
    with jax.enable_x64():
        assert_trees_close(jax.jit(jax.value_and_grad(ours))(found, boxes, labels), expected, 1e-9)


def test_equally_hard_negatives_are_taken_in_order_and_no_more_than_asked():
    rng = np.random.default_rng(0)
    values, counts = rng.integers(0, 4, (200, 9)).astype(np.float32), rng.integers(0, 12, (200, 1))
    ranks = np.argsort(np.argsort(-values, axis=1, kind="stable"), axis=1)
    np.testing.assert_array_equal(jax.jit(multibox._largest)(values, counts), ranks < counts)
