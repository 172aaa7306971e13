"""A classifier that says whether a loader's pixels still mean what the originals mean."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchlib.base import progress
from benchlib.base.errors import BenchlibError
from benchlib.loading.settings import Settings

_BATCH_SIZE = 16


@dataclass(frozen=True)
class Judge:
    scores: Callable[[torch.Tensor], Any]  # of normalised (N, C, H, W) images
    mean_std: tuple[Sequence[float], Sequence[float]] | None = None  # a timm model's own; else the recipe's

    def _answers(self, pictures: Sequence[np.ndarray], settings: Settings) -> list[int]:
        progress.heartbeat()
        images = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 255
        mean, std = (
            torch.tensor(v).view(-1, 1, 1) for v in self.mean_std or settings.mean_std(images.shape[1])
        )
        weight = (
            next(self.scores.parameters(), images) if isinstance(self.scores, torch.nn.Module) else images
        )
        with torch.no_grad():
            scores = self.scores(((images - mean) / std).to(weight))
        scores = torch.as_tensor(getattr(scores, "logits", scores))
        if scores.ndim != 2 or len(scores) != len(images):
            raise BenchlibError(
                f"The judge gave scores shaped {tuple(scores.shape)} for {len(images)} images. Give a row "
                "for each."
            )
        return scores.argmax(dim=1).tolist()

    def agreement(
        self, pictures: Sequence[np.ndarray], references: Sequence[np.ndarray], settings: Settings
    ) -> float:
        """Returns the share of the pairs on which the judge gives the same answer.

        Equal pixels need no asking.
        """
        pairs = [pair for pair in zip(pictures, references, strict=True) if not np.array_equal(*pair)]
        differing = 0
        for start in range(0, len(pairs), _BATCH_SIZE):
            sides = zip(*pairs[start : start + _BATCH_SIZE], strict=True)
            ours, theirs = (self._answers(side, settings) for side in sides)
            differing += sum(a != b for a, b in zip(ours, theirs, strict=True))
        return float(1 - differing / len(pictures))


def judge_of(given: object) -> Judge | None:
    """Makes a judge of a function, or of a timm model's name."""
    if given is None or isinstance(given, Judge):
        return given
    if isinstance(given, torch.nn.Module) and given.training:  # dropout would disagree with itself
        return Judge(copy.deepcopy(given).eval())
    if callable(given):
        return Judge(given)
    if not isinstance(given, str):
        raise BenchlibError(
            f"judge={given!r} is not valid. Give a function of images, or a timm model's name."
        )
    try:
        import timm

        model: Any = timm.create_model(given, pretrained=True).eval()
    except ImportError as error:
        raise BenchlibError(f"judge={given!r} needs timm. To get it: pip install timm") from error
    except Exception as error:  # timm and its hub's client each have their own
        raise BenchlibError(f"Cannot get the pretrained model {given!r} from timm: {error}") from error
    return Judge(model, (model.pretrained_cfg["mean"], model.pretrained_cfg["std"]))
