"""MixUp and CutMix, as torchvision's v2 has them: each image is mixed with the one before it in the batch."""

import math

import numpy as np
import torch

from benchlib.base.errors import BenchlibError
from benchlib.loading.finish import SERIAL_ELEMENTS
from benchlib.transforms.recipe import Recipe


def _blend(image: torch.Tensor, other: torch.Tensor, share: float) -> None:
    if image.dtype == torch.uint8:
        image.copy_(image.float().lerp_(other.float(), share).round_())
    else:
        image.lerp_(other, share)


def mix_up(images: torch.Tensor, kept: float) -> None:
    if images.is_cuda:
        return _blend(images, images.roll(1, 0), 1 - kept)
    rows = (images if images.is_contiguous() else images.permute(0, 2, 3, 1)).view(len(images), -1)
    for columns in rows.split(SERIAL_ELEMENTS, dim=1):
        parts = [columns[-1].clone(), *columns]
        for number in range(len(rows), 0, -1):
            _blend(parts[number], parts[number - 1], 1 - kept)


def cut_mix(images: torch.Tensor, kept: float, centre: tuple[int, int]) -> float:
    """Returns the share that is really kept, since the box ends at the image's edges."""
    halves = [int(math.sqrt(1 - kept) / 2 * side) for side in images.shape[2:]]
    rows, columns = (slice(max(0, at - half), at + half) for at, half in zip(centre, halves, strict=True))
    boxes = images[:, :, rows, columns]
    if images.is_cuda:
        boxes.copy_(boxes.roll(1, 0))
    else:
        values = (boxes.view(torch.int16) if boxes.dtype == torch.bfloat16 else boxes).numpy()
        parts = [values[-1].copy(), *values]
        for number in range(len(values), 0, -1):
            parts[number][:] = parts[number - 1]
    return 1 - boxes[0, 0].numel() / images[0, 0].numel()


def _as_shares(labels: torch.Tensor, classes: int) -> torch.Tensor:
    if labels.is_floating_point():
        return labels.float()
    if labels.ndim != 1 or (not labels.is_cuda and not 0 <= labels.min() <= labels.max() < classes):
        raise BenchlibError(
            f"mixup and cutmix need labels from 0 to {classes - 1}. Leave out the other samples."
        )
    return labels.new_zeros((len(labels), classes), dtype=torch.float32).scatter_(
        1, labels[:, None].long(), 1
    )


def mixed(
    images: torch.Tensor, labels: torch.Tensor, recipe: Recipe, classes: int, rng: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a batch after mixup or cutmix. It may overwrite `images`."""
    if not isinstance(images, torch.Tensor) or images.ndim != 4:
        raise BenchlibError("mixup and cutmix need one (C, H, W) image per sample. Change the transform.")
    if not images.is_contiguous(memory_format=torch.channels_last):
        images = images.contiguous()
    if recipe.cutmix and (not recipe.mixup or rng.random() < 0.5):
        centre = int(rng.integers(images.shape[2])), int(rng.integers(images.shape[3]))
        kept = cut_mix(images, rng.beta(recipe.cutmix, recipe.cutmix), centre)
    else:
        mix_up(images, kept := rng.beta(recipe.mixup, recipe.mixup))
    shares = _as_shares(labels, classes)
    if shares.is_cuda:
        return images, shares.lerp(shares.roll(1, 0), 1 - kept)
    values = shares.numpy()  # with many classes, torch would wake its thread pool for this
    return images, torch.from_numpy(values * np.float32(kept) + np.roll(values, 1, 0) * np.float32(1 - kept))
