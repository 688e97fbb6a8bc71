"""torchvision's SSD300 with a loss that takes the batch whole. Imports no JAX.

torchvision's own loss loops over the images and indexes by masks, so it waits for the host many
times a step and can be neither compiled nor captured in a graph. This one gives the same value.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList

_SIDE = 300
_CELLS = (38, 19, 10, 5, 3, 1)


class Detector(nn.Module):
    """From normalised images to the logits and offsets of each default box."""

    anchors: Tensor

    def __init__(self, ssd: Any) -> None:
        super().__init__()
        self.backbone, self.head = ssd.backbone, ssd.head
        image = ImageList(torch.empty(1, 3, _SIDE, _SIDE), [(_SIDE, _SIDE)])
        (anchors,) = ssd.anchor_generator(image, [torch.empty(1, 1, n, n) for n in _CELLS])
        self.register_buffer("anchors", anchors, persistent=False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.head(list(self.backbone(images).values()))
        return outputs["cls_logits"], outputs["bbox_regression"]


def multibox_loss(
    logits: Tensor, offsets: Tensor, anchors: Tensor, labels: Tensor, boxes: Tensor
) -> Tensor:
    """`labels` is `[batch, objects]`, with 0 in unused places, and `boxes` has their corners."""
    classes, objects = _match(anchors, labels, boxes)
    positive = classes > 0
    size, own_size = objects[..., 2:] - objects[..., :2], anchors[:, 2:] - anchors[:, :2]
    shift = (objects[..., :2] + objects[..., 2:] - anchors[:, :2] - anchors[:, 2:]) / 2
    wanted = torch.cat([10 * shift / own_size, 5 * torch.log(size / own_size)], dim=-1)
    place = nn.functional.smooth_l1_loss(offsets, wanted, reduction="none").sum(dim=-1)
    entropy = nn.functional.cross_entropy(logits.flatten(0, 1), classes.flatten(), reduction="none")
    entropy = entropy.view_as(classes)

    order = entropy.detach().masked_fill(positive, -torch.inf).argsort(dim=1, descending=True)
    ranks = torch.arange(len(anchors), device=order.device)
    hard = torch.zeros_like(positive).scatter(1, order, ranks < 3 * positive.sum(1, keepdim=True))
    total = (place * positive + entropy * (positive | hard)).sum()
    return total / positive.sum().clamp(min=1)


def _match(anchors: Tensor, labels: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Each default box's class, and its object's box: its own where it has none."""
    listed, real = boxes[:, :, None], labels[..., None] > 0
    sides = listed[..., 2:].minimum(anchors[:, 2:]) - listed[..., :2].maximum(anchors[:, :2])
    shared = sides[..., 0].clamp(min=0) * sides[..., 1].clamp(min=0)
    overlap = torch.where(real, shared / (_area(listed) + _area(anchors) - shared), -1)
    most, nearest = overlap.max(dim=1)
    places = torch.arange(len(anchors), device=boxes.device)
    numbers = torch.arange(labels.shape[1], device=boxes.device)[:, None]
    wanted = real & (overlap.argmax(dim=2, keepdim=True) == places)
    claimant = torch.where(wanted, numbers, -1).amax(dim=1)
    chosen, matched = torch.where(claimant >= 0, claimant, nearest), (claimant >= 0) | (most >= 0.5)
    objects = boxes.gather(1, chosen[..., None].expand(-1, -1, 4))
    return labels.gather(1, chosen) * matched, torch.where(matched[..., None], objects, anchors)


def _area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
