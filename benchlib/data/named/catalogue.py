"""The six datasets that can be asked for by name."""

from dataclasses import dataclass

from benchlib.base.errors import check_choice
from benchlib.transforms.recipe import RECIPES, Recipe


@dataclass(frozen=True)
class DatasetInfo:
    name: str  # as torchvision spells it
    classes: int
    channels: int
    recipe: Recipe


DATASETS = {
    name.lower(): DatasetInfo(name, classes, RECIPES[name.lower()].channels, RECIPES[name.lower()])
    for name, classes in (
        ("MNIST", 10),
        ("FashionMNIST", 10),
        ("SVHN", 10),
        ("CIFAR10", 10),
        ("CIFAR100", 100),
        ("ImageNet", 1000),
    )
}


def dataset_info(name: str) -> DatasetInfo:
    """Returns a named dataset's number of `classes` and `channels`, and its `recipe`. It reads no data."""
    key = name.lower() if isinstance(name, str) else name
    check_choice("dataset", key, DATASETS)
    return DATASETS[key]
