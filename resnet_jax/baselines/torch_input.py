"""torchvision's `ImageFolder` and `DataLoader`, making the same batches at its best settings."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torchvision
from torchvision import transforms

from input_pipeline.resources import usable_cpus
from resnet_jax.config import Config, DataConfig
from resnet_jax.timing import Method, Timing, time_batches


def build_transform(data: DataConfig) -> Any:
    """It ends at uint8, as ours does: normalising on the host would only slow it down."""
    size = data.image_size
    steps = [transforms.RandomResizedCrop(size)]
    if data.crop != "resized":
        steps = [transforms.Resize(size), transforms.CenterCrop(size)]
    if data.crop == "pad":
        steps.append(transforms.RandomCrop(size, data.padding))
    if data.flip:
        steps.append(transforms.RandomHorizontalFlip())
    return transforms.Compose([*steps, transforms.PILToTensor()])


class _Listed(torch.utils.data.Dataset[Any]):
    """What people write for a table of labels, with `ImageFolder`'s own decoding."""

    def __init__(self, paths: list[str], transform: Any) -> None:
        self._paths, self._transform = paths, transform

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self._transform(torchvision.datasets.folder.default_loader(self._paths[index])), 0


def measure(
    config: Config, method: Method, folder: Path | list[str]
) -> tuple[Timing, int, dict[str, Any]]:
    """Try each worker count for a round. Returns the best one's timing, it, and details."""
    transform = build_transform(config.data)
    dataset = (
        _Listed(folder, transform)
        if isinstance(folder, list)
        else torchvision.datasets.ImageFolder(folder, transform, allow_empty=True)
    )
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")

    def time_with(workers: int, method: Method) -> Timing:
        # One endless epoch, so that the workers never stop and start again.
        sampler = torch.utils.data.RandomSampler(dataset, num_samples=2**40)
        loader = torch.utils.data.DataLoader(
            dataset, config.batch_size, sampler=sampler, num_workers=workers
        )
        return time_batches(iter(loader), workers, method)

    cores = usable_cpus()
    counts = sorted({0, cores - 1, cores, cores + (cores + 1) // 2, 2 * cores})
    tried = {n: time_with(n, Method(1, method.steps)).median_ms for n in counts}
    best = min(tried, key=tried.__getitem__)
    rates = {workers: 1000 * config.batch_size / ms for workers, ms in tried.items()}
    details = {"torch": str(torch.__version__), "images_per_second_by_workers": rates}
    return time_with(best, method), best, details
