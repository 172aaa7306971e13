"""Verifies a loader of masks or objects against torchvision, which makes each sample with the same draws."""

from collections import Counter
from typing import Any

import numpy as np
import torch

from benchlib.base import progress
from benchlib.base.errors import WrongData
from benchlib.base.randomness import seeded
from benchlib.loading.annotated.batches import AnnotatedBatches
from benchlib.loading.plan import Plan
from benchlib.order.shuffle import sample_seeds
from benchlib.order.spread import LANDMARKS, spread, spread_over_landmarks
from benchlib.results.records import Verification
from benchlib.verification.overlays import as_levels, overlay

_MOST_PIXEL_ERROR, _MOST_SHIFT, _MOST_MASK_SHARE = 4.0, 0.5, 0.005  # levels, px, and a share of the pixels
_MOST_SAMPLES, _MOST_BATCH_SIZE = 64, 8


def _check_form(what: str, ours: Any, theirs: torch.Tensor) -> None:
    if not isinstance(ours, torch.Tensor) or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        form = f"{tuple(ours.shape)} {ours.dtype}" if isinstance(ours, torch.Tensor) else type(ours).__name__
        raise WrongData(f"{what} is {form}, not {tuple(theirs.shape)} {theirs.dtype}")


def _check_mask(what: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    _check_form(what, ours, theirs)
    if (differs := ours != theirs).any():
        if not torch.isin(ours[differs], theirs.unique()).all():
            raise WrongData(f"{what} has classes that its file has not, as from blending")
        if (share := differs.flatten(-2).float().mean(-1).max()) > _MOST_MASK_SHARE:
            raise WrongData(f"{what} differs from torchvision's in {share:.1%} of its pixels")


def _check_objects(name: str, ours: Any, theirs: dict[str, Any]) -> None:
    if not isinstance(ours, dict) or ours.keys() != theirs.keys() or ours["image_id"] != theirs["image_id"]:
        raise WrongData(f"the target of {name} is not a dict of its own {', '.join(theirs)}")
    for key in [key for key in ("boxes", "labels", "keypoints") if key in theirs]:
        _check_form(f"the tensor of {key} for {name}", ours[key], theirs[key])
        if ours[key].numel() and not (shift := (ours[key] - theirs[key]).abs().max()) <= _MOST_SHIFT:
            how = "not torchvision's" if key == "labels" else f"up to {shift:.1f} px off torchvision's"
            raise WrongData(f"the {key} of {name} are {how}")
    if "masks" in theirs:
        _check_mask(f"a mask of {name}", ours["masks"], theirs["masks"])


def _pixel_error(name: str, ours: torch.Tensor, theirs: torch.Tensor) -> float:
    _check_form(f"the image {name}", ours, theirs)
    span = 255 if theirs.dtype == torch.uint8 else max(1.0, float(theirs.max() - theirs.min()))
    error = 255 / span * float((ours.float() - theirs.float()).abs().mean())
    if not error <= _MOST_PIXEL_ERROR:
        raise WrongData(f"the image {name} is {error:.1f} of 255 off torchvision's")
    return error


def check_annotated(plan: Plan, samples: int) -> tuple[Verification, np.ndarray]:
    """Returns what was found, and pictures of a few samples. Raises `WrongData` for a fault."""
    batch_size = min(plan.settings.batch_size, _MOST_BATCH_SIZE)
    plan, source = plan.with_settings(with_index=True, batch_size=batch_size, device=None), plan.source()
    chosen = spread_over_landmarks(len(source), min(samples, _MOST_SAMPLES))
    shown, pictures = chosen[spread(len(chosen), LANDMARKS)].tolist(), {}
    with plan.open() as loader:
        loader.order.unshard()
        loader.order.restrict(chosen)
        truth, errors, seen = AnnotatedBatches(source, loader.settings), [], Counter[int]()
        rows = {
            int(row): int(index)
            for row, index in zip(loader.origin.in_given_rows(chosen), chosen, strict=True)
        }
        for images, targets, indices in loader:
            if not len(images) == len(targets) == len(indices):
                raise WrongData("a batch has not as many targets as images")
            for image, target, index in zip(
                images, targets, map(rows.__getitem__, indices.tolist()), strict=True
            ):
                progress.heartbeat()
                seed, name = (
                    int(sample_seeds(np.array([index]), loader.settings.seed, 0)[0]),
                    source.name(index),
                )
                with seeded(seed):
                    wanted_image, wanted = truth.sample(index, seed)
                errors.append(_pixel_error(name, image, wanted_image))
                if isinstance(wanted, dict):
                    _check_objects(name, target, wanted)
                else:
                    _check_mask(f"the mask of {name}", target, wanted.long())
                seen[index] += 1
                if index in shown:
                    pictures[index] = overlay(as_levels(image), target, source.classes)
    if seen != Counter(chosen.tolist()):
        raise WrongData(f"an epoch has {seen.total():,} samples, not each of {len(chosen):,} once")
    found = Verification(
        samples_compared=len(errors),
        whole_epoch_counted=len(chosen) == len(source),
        pixel_error=float(np.mean(errors)),
        pixel_error_worst=max(errors),
        training_checked=plan.settings.augment,
    )
    return found, np.array([pictures[index] for index in shown])
