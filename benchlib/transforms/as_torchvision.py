"""A recipe as torchvision runs it: what DataLoader workers do, and what verification compares with."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from PIL import Image

from benchlib.transforms.colour import starts_gray
from benchlib.transforms.recipe import Recipe
from benchlib.transforms.steps import Steps

Transform = Callable[[Image.Image], Any]


def _in_mode(mode: str, image: Image.Image) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _each(views: Sequence[Transform], image: Image.Image) -> list[Any]:
    return [view(image) for view in views]


def _as_picture(recipe: Recipe, image: Any) -> Image.Image:
    from torchvision.transforms.functional import to_pil_image

    mean, std = (image.new_tensor(values).view(-1, 1, 1) for values in (recipe.mean, recipe.std))
    return to_pil_image((255 * (image * std + mean)).round().clamp(0, 255).byte())


def view_in_torchvision(recipe: Recipe, steps: Steps, floats: bool = False) -> Transform:
    """Returns a view's steps as a transform. It gives a picture, or with `floats` a normalised tensor."""
    from torchvision import transforms

    early, late = ([s.in_torchvision(transforms) for s in steps if s.on_floats is on] for on in (False, True))
    chain = [partial(_in_mode, "L" if starts_gray(steps, recipe.channels) else "RGB"), *early]
    if recipe.channels == 1:
        chain.append(partial(_in_mode, "L"))
    if floats or late:
        chain += [transforms.ToTensor(), transforms.Normalize(recipe.mean, recipe.std), *late]
        chain += [] if floats else [partial(_as_picture, recipe)]
    return transforms.Compose(chain)


def in_torchvision(recipe: Recipe | None, training: bool, floats: bool = False) -> Transform:
    """Returns a recipe as a transform. With several views, that gives a list."""
    from torchvision import transforms

    if recipe is None:
        return transforms.Compose([transforms.ToTensor()] * floats)
    views = [view_in_torchvision(recipe, steps, floats) for steps in recipe.steps_by_view(training)]
    return views[0] if len(views) == 1 else partial(_each, views)


def as_planes(values: Any) -> Any:
    import torch

    return torch.from_numpy(values.transpose(2, 0, 1).copy())


def bands_in_torchvision(recipe: Recipe | None, training: bool) -> Transform:
    """Returns a recipe as a transform from float32 (H, W, C) to a normalised tensor."""
    from torchvision import transforms

    def view(steps: Steps) -> Transform:
        early, late = (
            [s.in_torchvision(transforms) for s in steps if s.on_floats is on] for on in (False, True)
        )
        normalise = [transforms.Normalize(recipe.mean, recipe.std)] if recipe else []
        return transforms.Compose([as_planes, *early, *normalise, *late])

    views = [*map(view, recipe.steps_by_view(training) if recipe else [()])]
    return views[0] if len(views) == 1 else partial(_each, views)
