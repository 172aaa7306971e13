"""A recipe as torchvision transforms: what the DataLoader backends run, and verification's yardstick."""

from collections.abc import Callable
from functools import partial

from PIL import Image
from torchvision import transforms

from benchlib.recipes.recipe import Recipe
from benchlib.sources.decode import with_channels


def geometry(recipe: Recipe | None, *, augment: bool) -> Callable[[Image.Image], Image.Image]:
    """Everything in the recipe before normalisation."""
    if recipe is None:
        return transforms.Compose([])
    if augment and recipe.scale:
        steps = [transforms.RandomResizedCrop(recipe.size, recipe.scale, recipe.ratio)]
    else:
        steps = [transforms.Resize(recipe.short_side), transforms.CenterCrop(recipe.size)]
    if augment:
        steps += [transforms.RandomCrop(recipe.size, recipe.pad)] * bool(recipe.pad)
        steps += [transforms.RandomHorizontalFlip(recipe.flip)] * bool(recipe.flip)
        steps += [transforms.RandomRotation(recipe.rotate)] * bool(recipe.rotate)
    return transforms.Compose([partial(with_channels, channels=recipe.channels), *steps])
