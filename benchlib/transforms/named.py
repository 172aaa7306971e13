"""The built-in recipes. docs/transforms.md lists them."""

from dataclasses import replace

from benchlib.base.errors import BenchlibError, check_choice
from benchlib.transforms.chance import RandomApply
from benchlib.transforms.changes import Change
from benchlib.transforms.colour import ColorJitter, GaussianBlur, Sometimes
from benchlib.transforms.erasing import RandomErasing
from benchlib.transforms.policies import TrivialAugmentWide
from benchlib.transforms.recipe import Recipe, View, check_size
from benchlib.transforms.steps import Shape, Steps
from benchlib.transforms.timm_policies import increasing_rand_augment

_SMALL = Recipe(size=32, scale=None, crop_fraction=1, flip=0)
_SMALL_AUGMENTED = replace(_SMALL, pad=4, rotate=15)


def _like_timm(magnitude: int, *more: RandomErasing) -> Recipe:
    mean_colour = (124, 116, 104)
    then = (increasing_rand_augment(magnitude, "bicubic", mean_colour), *more)
    return Recipe(interpolation="bicubic", then=then, cutmix=1)


def _distortion(light: float, saturation: float, hue: float) -> Steps:
    spans = [(round(1 - amount, 9), 1 + amount) for amount in (light, light, saturation)]
    jitter = ColorJitter(spans[0], spans[1], spans[2], (-hue, hue))
    return RandomApply((jitter,), 0.8), Sometimes("RandomGrayscale", Change("gray"), 0.2)


def _blur(kernel_size: int, probability: float) -> RandomApply:
    return RandomApply((GaussianBlur((kernel_size, kernel_size)),), probability)


_DINO_VIEWS = (
    View(then=(_blur(13, 1.0),)),
    View(then=(_blur(13, 0.1), Sometimes("RandomSolarize", Change("solarize", (128,)), 0.2))),
    *[View(then=(_blur(13, 0.5),), scale=(0.05, 0.4), share=96 / 224)] * 8,
)

RECIPES = {
    "imagenet": Recipe(),
    "mnist": replace(_SMALL, mean=(0.1307,), std=(0.3081,)),
    "fashionmnist": replace(_SMALL, mean=(0.5,), std=(0.5,)),
    "svhn": replace(_SMALL_AUGMENTED, mean=(0.4377, 0.4438, 0.4728), std=(0.1980, 0.2010, 0.1970)),
    "cifar10": replace(
        _SMALL_AUGMENTED, flip=0.5, mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616)
    ),
    "cifar100": replace(
        _SMALL_AUGMENTED, flip=0.5, mean=(0.5071, 0.4865, 0.4409), std=(0.2673, 0.2564, 0.2762)
    ),
    "torchvision-v2": Recipe(
        size=176,
        evaluation_size=224,
        crop_fraction=224 / 232,
        then=(TrivialAugmentWide(interpolation="bilinear"), RandomErasing(0.1)),
        mixup=0.2,
        cutmix=1,
    ),
    "timm-a2": replace(_like_timm(7), crop_fraction=0.95, mixup=0.1),
    "timm-a3": replace(_like_timm(6), size=160, evaluation_size=224, crop_fraction=0.95, mixup=0.1),
    "deit": replace(
        _like_timm(9, RandomErasing(0.25, (0.02, 1 / 3), (0.3, 1 / 0.3), noise="pixel")), mixup=0.8
    ),
    "simclr": Recipe(then=(*_distortion(0.8, 0.8, 0.2), _blur(23, 0.5)), views=(View(), View())),
    "dino": Recipe(
        scale=(0.4, 1), interpolation="bicubic", then=_distortion(0.4, 0.2, 0.1), views=_DINO_VIEWS
    ),
}


def resolve_recipe(recipe: Recipe | str | None, image_size: int | Shape | None) -> Recipe | None:
    """The recipe that the arguments of `load` ask for. None stands for the stored pixels, unchanged."""
    if not isinstance(recipe, Recipe):
        name = "imagenet" if recipe is None else recipe.lower() if isinstance(recipe, str) else recipe
        check_choice("recipe", name, (*RECIPES, "none"))
        recipe = RECIPES.get(name)
    if image_size is None:
        return recipe
    if recipe is None:
        raise BenchlibError("image_size has no effect with recipe='none'. Leave out one of the two.")
    return replace(recipe, size=check_size("image_size", image_size), evaluation_size=None)
