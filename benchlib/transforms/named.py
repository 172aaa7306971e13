"""The fields of each built-in recipe. docs/transforms.md lists them."""

from typing import Any

from benchlib.transforms.chance import RandomApply
from benchlib.transforms.changes import Change
from benchlib.transforms.colour import ColorJitter, GaussianBlur, Sometimes
from benchlib.transforms.erasing import RandomErasing
from benchlib.transforms.geometry import Flip, RandomCrop, Resize
from benchlib.transforms.policies import TrivialAugmentWide
from benchlib.transforms.steps import Steps, View
from benchlib.transforms.timm_policies import increasing_rand_augment

_SMALL = {"size": 32, "scale": None, "crop_fraction": 1, "flip": 0}
_SMALL_AUGMENTED = {**_SMALL, "pad": 4, "rotate": 15}


def _like_timm(magnitude: int, *more: RandomErasing) -> dict[str, Any]:
    mean_colour = (124, 116, 104)
    then = (increasing_rand_augment(magnitude, "bicubic", mean_colour), *more)
    return {"interpolation": "bicubic", "then": then, "cutmix": 1}


def _distortion(light: float, saturation: float, hue: float) -> Steps:
    spans = [(round(1 - amount, 9), 1 + amount) for amount in (light, light, saturation)]
    jitter = ColorJitter(spans[0], spans[1], spans[2], (-hue, hue))
    return RandomApply((jitter,), 0.8), Sometimes("RandomGrayscale", Change("gray"), 0.2)


def _blur(kernel_size: int, probability: float) -> RandomApply:
    return RandomApply((GaussianBlur((kernel_size, kernel_size)),), probability)


def diffusion_fields(size: int) -> dict[str, Any]:
    then = (Resize(size, "lanczos"), RandomCrop(size), Flip(0.5))
    return {
        "size": size,
        "scale": None,
        "flip": 0,
        "crops": False,
        "then": then,
        "mean": (0.5,) * 3,
        "std": (0.5,) * 3,
    }


_DINO_VIEWS = (
    View(then=(_blur(13, 1.0),)),
    View(then=(_blur(13, 0.1), Sometimes("RandomSolarize", Change("solarize", (128,)), 0.2))),
    *[View(then=(_blur(13, 0.5),), scale=(0.05, 0.4), share=96 / 224)] * 8,
)

FIELDS_BY_NAME: dict[str, dict[str, Any]] = {
    "imagenet": {},
    "mnist": {**_SMALL, "mean": (0.1307,), "std": (0.3081,)},
    "fashionmnist": {**_SMALL, "mean": (0.5,), "std": (0.5,)},
    "svhn": {**_SMALL_AUGMENTED, "mean": (0.4377, 0.4438, 0.4728), "std": (0.1980, 0.2010, 0.1970)},
    "cifar10": {
        **_SMALL_AUGMENTED,
        "flip": 0.5,
        "mean": (0.4914, 0.4822, 0.4465),
        "std": (0.2470, 0.2435, 0.2616),
    },
    "cifar100": {
        **_SMALL_AUGMENTED,
        "flip": 0.5,
        "mean": (0.5071, 0.4865, 0.4409),
        "std": (0.2673, 0.2564, 0.2762),
    },
    "torchvision-v2": {
        "size": 176,
        "evaluation_size": 224,
        "crop_fraction": 224 / 232,
        "then": (TrivialAugmentWide(interpolation="bilinear"), RandomErasing(0.1)),
        "mixup": 0.2,
        "cutmix": 1,
    },
    "timm-a2": {**_like_timm(7), "crop_fraction": 0.95, "mixup": 0.1},
    "timm-a3": {**_like_timm(6), "size": 160, "evaluation_size": 224, "crop_fraction": 0.95, "mixup": 0.1},
    "deit": {
        **_like_timm(9, RandomErasing(0.25, (0.02, 1 / 3), (0.3, 1 / 0.3), noise="pixel")),
        "mixup": 0.8,
    },
    "simclr": {"then": (*_distortion(0.8, 0.8, 0.2), _blur(23, 0.5)), "views": (View(), View())},
    "clip": {
        "scale": (0.9, 1),
        "flip": 0,
        "crop_fraction": 1,
        "interpolation": "bicubic",
        "mean": (0.48145466, 0.4578275, 0.40821073),
        "std": (0.26862954, 0.26130258, 0.27577711),
    },
    "diffusion": diffusion_fields(512),
    "dino": {
        "scale": (0.4, 1),
        "interpolation": "bicubic",
        "then": _distortion(0.4, 0.2, 0.1),
        "views": _DINO_VIEWS,
    },
}
