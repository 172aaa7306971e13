"""A look at a dataset, and at one of its images through each backend."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from benchlib.base.errors import BadImage, BenchlibError, check_int, counted
from benchlib.base.limits import usable_cores
from benchlib.base.parallel import ordered_map, spans
from benchlib.bench.cases import expand, opened
from benchlib.bench.entries import entries_for
from benchlib.bench.isolation import Isolation, JobFailed
from benchlib.bench.watcher import Progress, Watcher
from benchlib.data.decoding.decode import check_intact, to_array
from benchlib.data.formats.location import Source
from benchlib.data.samples import Samples, spread
from benchlib.data.targets import Targets
from benchlib.loading.plan import Plan
from benchlib.order.histogram import magnitudes

SHOWN_IMAGES = 8  # that `through_each_backend` can choose from


@dataclass(frozen=True)
class Survey:
    class_counts: pd.Series
    sizes: pd.DataFrame  # width, height and count, among the images that were looked at
    bad: list[str]  # what is wrong with each that cannot be read
    looked_at: int
    total: int
    targets: str

    def __str__(self) -> str:
        total = self.total
        among = "" if self.looked_at == total else f" among {self.looked_at:,} evenly spread"
        found = f"{counted(total, 'image')} {self.targets}; {len(self.bad):,} bad{among}"
        return "\n".join([found, *self.bad[:20], *["..."] * (len(self.bad) > 20)])


def _look(samples: Samples, indices: np.ndarray) -> list[tuple[int, int] | str]:
    found: list[tuple[int, int] | str] = []
    for index in samples.in_turn(indices):
        try:
            item, data = samples.item_and_bytes(index)
            check_intact(data, samples.name(index))
            found.append(item.size if samples.are_pictures else item.shape[1::-1])
        except BadImage as error:
            found.append(str(error))
    return found


def _counts(targets: Targets) -> pd.Series:
    """Of each class or label. Floats are counted in ten bins."""
    if targets.kind == "float":
        counts, edges = np.histogram(magnitudes(targets.values))
        return pd.Series(counts, [f"{low:.3g} to {high:.3g}" for low, high in pairwise(edges)])
    if targets.kind == "multilabel":
        return pd.Series(targets.values.sum(axis=0).astype(int), targets.classes)
    return pd.Series(
        np.bincount(targets.values[targets.values >= 0], minlength=len(targets.classes)), targets.classes
    )


def survey(samples: Samples, most: int, watcher: Watcher = lambda progress: None) -> Survey:
    """Counts all labels, and decodes at most `most` images."""
    chosen = spread(len(samples), check_int("max_images", most, 1))
    tasks = [chosen[span] for span in spans(len(chosen), 64)]
    found: list[tuple[int, int] | str] = []
    for part in ordered_map(partial(_look, samples), tasks, min(usable_cores(), len(tasks))):
        found += part
        watcher(Progress(len(found), len(chosen), "decoding"))
    samples.close()
    sizes = Counter(one for one in found if not isinstance(one, str))
    return Survey(
        _counts(samples.targets),
        pd.DataFrame([(*size, count) for size, count in sizes.items()], columns=["width", "height", "count"]),
        [one for one in found if isinstance(one, str)],
        len(chosen),
        len(samples),
        str(samples.targets),
    )


def _evaluated(plan: Plan, index: int) -> np.ndarray:
    with plan.open() as loader:
        loader.restrict(np.array([index]))
        return np.array(next(iter(loader))[0][0].cpu().permute(1, 2, 0).numpy())


def through_each_backend(
    source: Source, backend: Any, image: int, **options: Any
) -> dict[str, np.ndarray | str]:
    """One image as each case evaluates it, or why it cannot. The first entry is torchvision's.

    Only a few images are converted, so this is quick on any dataset.
    """
    options |= {"dtype": "uint8", "workers": 1, "shuffle": False}
    expanded = [case for case in expand(source, backend, options, baseline=False) if case.plan]
    cases = [replace(case, plan=case.plan.with_settings(augment=False)) for case in expanded if case.plan]
    first = cases[0].plan
    assert first is not None
    with closing(first.source()) as whole:
        if not whole.are_pictures:
            raise whole.no_pictures("this view")
        shown = spread(len(whole), SHOWN_IMAGES)
        image = check_int("image", image, 0, len(shown) - 1)
        pictures: dict[str, np.ndarray | str] = {
            "torchvision": to_array(first.settings.transform(whole.image(int(shown[image]))))
        }
    with Isolation(timeout_s=120) as isolation:
        for entry in entries_for(opened(cases, SHOWN_IMAGES)):
            plan = entry.plan
            index = image if entry.result.samples_used else int(shown[image])
            name = f"{plan.backend.name}\n{entry.result.reads}"
            try:
                if entry.alive and name not in pictures:
                    pictures[name] = isolation.call(partial(_evaluated, plan, index), 1)
            except (JobFailed, BenchlibError) as error:
                pictures[name] = str(error)
    return pictures
