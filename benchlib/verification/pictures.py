"""Compares delivered images with torchvision's. All distances are mean absolute differences, out of 255."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy
import torch
from PIL import Image

from benchlib.base.limits import usable_cores
from benchlib.data.decoding.decode import to_array
from benchlib.loading.settings import Settings

# Thumbnails this small average away what resampling and JPEG change, and keep what a wrong picture changes.
_SIDE = 8
_WRONG_PICTURE = 32.0  # for one thumbnail
_WRONG_ON_AVERAGE = 8.0
_WRONG_LEVEL = 3.0  # for a channel's mean over all images
_WRONG_CONTRAST = 0.05

_MISTAKES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "have their channels reversed (BGR)": lambda thumbs: thumbs[..., ::-1],
    "are mirrored": lambda thumbs: thumbs[:, :, ::-1],
    "are upside down": lambda thumbs: thumbs[:, ::-1],
    "have height and width swapped": lambda thumbs: thumbs.swapaxes(1, 2),
}


def denormalised(images: torch.Tensor, settings: Settings) -> torch.Tensor:
    """Returns a copy of the batch as floats on a scale of 0 to 255, not clipped."""
    pixels = images.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
    if images.dtype != torch.uint8:
        mean, std = (
            255 * torch.tensor(values).view(-1, 1, 1) for values in settings.mean_std(images.shape[1])
        )
        pixels.mul_(std).add_(mean)
    return pixels


def _averaged(pixels: np.ndarray, axis: int) -> np.ndarray:
    length, lines = pixels.shape[axis], np.moveaxis(pixels, axis, 0)
    parts = [lines[i * length // _SIDE : -(-(i + 1) * length // _SIDE)] for i in range(_SIDE)]
    return np.stack([part.mean(axis=0, dtype=np.float32) for part in parts], axis=axis)


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Returns the thumbnail of (H, W, C), or of a batch of those."""
    return _averaged(_averaged(pixels, -3), -2)


def render(picture_of: Callable[[int], list[Image.Image]], indices: np.ndarray) -> list[list[np.ndarray]]:
    """Renders samples on threads.

    `picture_of` gives several versions of a sample. Returns one list of pixels per version.
    """
    in_turn = np.sort(indices)  # so that a compressed chunk is not decompressed for each of its samples
    with ThreadPoolExecutor(min(8, usable_cores())) as pool:
        rows = list(pool.map(lambda index: [to_array(image) for image in picture_of(index)], in_turn))
    return [
        list(version) for version in zip(*(rows[i] for i in np.searchsorted(in_turn, indices)), strict=True)
    ]


def _distances(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    rows, other_rows = one.reshape(len(one), -1), other.reshape(len(other), -1)
    return scipy.spatial.distance.cdist(rows, other_rows, "cityblock") / one[0].size


def identify(
    thumbs: np.ndarray, labels: np.ndarray, true_thumbs: np.ndarray, true_labels: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Finds out which sample each delivered image is, from its pixels alone, and what is wrong.

    Images are paired one to one with samples, so that copies of a picture within a dataset do no harm.
    """
    distances = _distances(thumbs, true_thumbs)
    nearest = distances.min(axis=1)
    for mistake, undo in _MISTAKES.items():
        if _distances(undo(thumbs), true_thumbs).min(axis=1).mean() < 0.7 * nearest.mean() - 0.05:
            return distances.argmin(axis=1), [f"the images {mistake}"]

    # Ties are broken at random. Taking the first of several copies would make any order look sorted.
    noise = np.random.default_rng(0).uniform(0, 1e-6, distances.shape)
    other_label = labels[:, None] != true_labels
    rows, paired = scipy.optimize.linear_sum_assignment(distances + noise + 1e4 * other_label)
    allowed = 2 * nearest + 1
    mislabelled = np.where(other_label, np.inf, distances).min(axis=1) > allowed
    repeated = (distances[rows, paired] > allowed) | other_label[rows, paired]
    foreign = nearest > _WRONG_PICTURE

    count, truth = len(thumbs), true_thumbs[paired]
    level = np.abs((thumbs - truth).mean(axis=(0, 1, 2))).max()
    contrast = np.abs(thumbs.std(axis=(0, 1, 2)) - truth.std(axis=(0, 1, 2))).max()
    if foreign.any() or nearest.mean() > _WRONG_ON_AVERAGE:
        wrong = max(foreign.sum(), (nearest > _WRONG_ON_AVERAGE).sum())
        return paired, [
            f"{wrong} of {count} images resemble no sample (a wrong crop, normalisation or picture)"
        ]
    if mislabelled.any():
        return paired, [f"{mislabelled.sum()} of {count} images have another sample's label"]
    if repeated.any():
        return paired, [f"{repeated.sum()} of {count} samples are missing, and others come in their place"]
    if level > _WRONG_LEVEL or contrast > _WRONG_CONTRAST * truth.std() + 1:
        return paired, [
            f"the normalisation is wrong: levels are {level:.1f}/255 off, contrast {contrast:.1f}/255"
        ]
    return paired, []


def colour_mismatch(crops: np.ndarray, wholes: np.ndarray) -> float:
    """Returns how far crops' mean colours are from their own images', relative to all: 1 if unrelated."""
    distances = _distances(crops.mean(axis=(1, 2)), wholes.mean(axis=(1, 2)))
    return float((distances.trace() / len(crops) + 1) / (distances.mean() + 1))
