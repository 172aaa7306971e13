"""The captions of a batch."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from benchlib.data.samples import Samples
from benchlib.loading.settings import Settings
from benchlib.loading.transfer import each_array, to_device
from benchlib.order.shuffle import sample_seeds


def captions_in(
    source: Samples, rows: list[int], settings: Settings, epoch: int, device: torch.device
) -> Any:
    """Returns the captions in those rows. Of several, training draws one, and others take the first."""
    annotations = source.targets.annotations
    assert annotations
    draws = sample_seeds(np.array(rows), settings.seed, epoch).tolist()
    chosen = [
        captions[draw % len(captions) if settings.split == "train" else 0]
        for captions, draw in zip(map(annotations.captions, rows), draws, strict=True)
    ]
    if settings.caption_transform is None:
        return chosen
    labels = default_collate([*map(settings.caption_transform, chosen)])
    return each_array(partial(to_device, device=device), labels)
