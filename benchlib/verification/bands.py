"""Checks a loader of arrays that are no pictures. No copy changes their values."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from benchlib.base import progress
from benchlib.base.errors import WrongData
from benchlib.data.samples import Samples
from benchlib.loading.engine import Engine
from benchlib.loading.plan import Plan
from benchlib.order.spread import spread
from benchlib.results.records import Verification
from benchlib.verification.delivery import count_whole_epoch, views_of
from benchlib.verification.pictures import colour_mismatch

_ENOUGH = 32


def _delivered(loader: Engine, chosen: np.ndarray, source: Samples) -> tuple[np.ndarray, list[np.ndarray]]:
    """Indices in the source, and for each the first view as (H, W, C)."""
    loader.order.restrict(chosen)
    loader.set_epoch(0)
    order, images = [], []
    for batch, labels, indices in loader:
        progress.heartbeat()
        if not np.array_equal(labels.cpu(), source.labels[indices.cpu().numpy()]):
            raise WrongData("images have another sample's label")
        order += indices.tolist()
        view = batch[:, None, None] if source.are_features else views_of(batch)[0]
        images += list(view.float().cpu().permute(0, 2, 3, 1).numpy().copy())
    return np.array(order), [images[place] for place in np.argsort(order)]


def _by_torchvision(plan: Plan, source: Samples, indices: np.ndarray) -> list[np.ndarray]:
    transform, made = plan.settings.transform, []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for index in np.sort(indices).tolist():
            progress.heartbeat()
            image = views_of(transform(source.item(index)))[0].to(plan.settings.torch_dtype)
            made.append(image.float().permute(1, 2, 0).numpy())
    source.close()
    return made


def _check_training(got: np.ndarray, usual: np.ndarray, plain: np.ndarray) -> None:
    """Raises unless the images are augmented, and their own.

    `usual` is torchvision's augmentation. All are on a scale of 0 to 255.
    """
    if got.shape == plain.shape and np.abs(got - plain).mean() < np.abs(usual - plain).mean() / 3:
        raise WrongData("training images are not augmented")
    mismatch, expected = colour_mismatch(got, plain), colour_mismatch(usual, plain)
    if expected < 0.6 and mismatch > (1 + expected) / 2:
        raise WrongData("training images do not belong to their labels")


def check_bands(
    plan: Plan, source: Samples, opener: Callable[[Plan], Engine], samples: int, seconds: float
) -> tuple[Verification, np.ndarray]:
    """Errors are in 255ths of each band's range. Also gives a few images, of up to three bands."""
    with opener(plan) as loader:
        kinds, images_per_s = count_whole_epoch(loader, source.targets, seconds)
        quality = loader.shuffle_quality()
    chosen = spread(len(source), int(min(samples, max(_ENOUGH, images_per_s * seconds))))
    evaluation = plan.with_settings(augment=False, with_index=True)
    with opener(evaluation) as loader:
        order, got = _delivered(loader, chosen, source)
    if len(set(order.tolist())) != len(chosen):
        raise WrongData(f"{len(chosen)} samples were asked for, and {len(set(order.tolist()))} came")
    wanted = _by_torchvision(evaluation, source, order)
    finite = np.ma.masked_invalid(np.concatenate([image.reshape(-1, source.channels) for image in wanted]))
    low, span = finite.min(0).filled(0), np.maximum(np.ptp(finite.filled(0), axis=0), 1e-30)

    def levels(image: np.ndarray) -> np.ndarray:
        return np.nan_to_num(255 * (image - low) / span, nan=-255, posinf=510, neginf=-510)

    errors = [
        float(np.abs(levels(a) - levels(b)).mean()) if a.shape == b.shape else 255.0
        for a, b in zip(got, wanted, strict=True)
    ]
    if wrong := sum(error > 0.5 for error in errors):
        raise WrongData(f"{wrong} of {len(errors)} images do not have their sample's values")
    if plan.settings.augment and plan.settings.recipe and plan.settings.shape:
        with opener(plan.with_settings(with_index=True)) as loader:
            got = _delivered(loader, chosen, source)[1]
        if len(got) >= _ENOUGH:
            _check_training(
                *(levels(np.array(some)) for some in (got, _by_torchvision(plan, source, order), wanted))
            )
    found = Verification(
        (), len(chosen), len(kinds) == len(source), float(np.mean(errors)), max(errors), quality
    )
    shown = levels(np.array([image for image in got[:8] if image.shape == got[0].shape]))
    return replace(found, loses=()), shown[..., : 3 if source.channels >= 3 else 1].clip(0, 255).astype(
        np.uint8
    )
