"""A recipe as torchvision transforms: what the DataLoader backends run, and verification's yardstick."""

from collections.abc import Callable
from functools import partial

from PIL import Image
from torchvision import transforms

from benchlib.data.decode import with_channels
from benchlib.data.recipe import Recipe


def geometry(recipe: Recipe | None, *, augment: bool) -> Callable[[Image.Image], Image.Image]:
    """Everything in the recipe before normalisation."""
    if recipe is None:
        return transforms.Compose([])
    if augment:
        crop = transforms.RandomResizedCrop(recipe.size, recipe.scale, recipe.ratio)
        steps = [crop, transforms.RandomHorizontalFlip(recipe.flip)]
    else:
        steps = [transforms.Resize(recipe.short_side), transforms.CenterCrop(recipe.size)]
    return transforms.Compose([partial(with_channels, channels=3), *steps])
