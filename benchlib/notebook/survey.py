"""A look at a dataset, and at one of its images through each backend."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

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
from benchlib.data.fetching import fetched_in_turn
from benchlib.data.formats.location import Source
from benchlib.data.not_pictures import no_pictures
from benchlib.data.samples import Samples
from benchlib.data.targets import Targets
from benchlib.loading.annotated.batches import AnnotatedBatches
from benchlib.loading.annotated.reader import Reader, header_of
from benchlib.loading.plan import Plan
from benchlib.order.histogram import magnitudes
from benchlib.order.spread import spread
from benchlib.verification.overlays import as_levels, overlay

SHOWN_IMAGES = 8  # that `through_each_backend` can choose from


@dataclass(frozen=True)
class Survey:
    class_counts: pd.Series
    sizes: pd.DataFrame  # width, height and count, among the images that were looked at
    bad: list[str]  # what is wrong with each that cannot be read
    looked_at: int
    total: int
    targets: str
    counted_by: str  # what `class_counts` has a row for

    def __str__(self) -> str:
        total = self.total
        among = "" if self.looked_at == total else f" among {self.looked_at:,} evenly spread"
        found = f"{counted(total, 'image')} {self.targets}; {len(self.bad):,} bad{among}"
        return "\n".join([found, *self.bad[:20], *["..."] * (len(self.bad) > 20)])


class _Seen(NamedTuple):
    size: tuple[int, int]
    classes: list[int]  # those in its mask or objects, or the number of words in its first caption


def _annotated_classes(samples: Samples, index: int, data: bytes) -> list[int]:
    """Returns `_Seen.classes`. Raises an error for annotations that do not fit their image."""
    if samples.targets.annotations is None:
        return []
    if samples.targets.kind == "text":
        return [len(samples.targets.annotations.captions(int(samples.labels[index]))[0].split())]
    example = Reader(samples, exif=None).example(index, header_of(data, samples.name(index)))
    return list(np.unique(example.objects.labels if example.objects else np.asarray(example.mask)).tolist())


def _look(samples: Samples, indices: np.ndarray) -> list[_Seen | str]:
    found: list[_Seen | str] = []
    for index in fetched_in_turn(samples, indices):
        try:
            item, data = samples.item_and_bytes(index)
            check_intact(data, samples.name(index))
            size = item.size if samples.are_pictures else item.shape[1::-1]
            found.append(_Seen(size, _annotated_classes(samples, index, data or b"")))
        except BadImage as error:
            found.append(str(error))
    return found


def _annotated_counts(targets: Targets, seen: list[_Seen]) -> pd.Series:
    """Returns how many of the images that were seen have each class, or each length of caption."""
    counts = Counter(number for one in seen for number in one.classes)
    if targets.kind == "text":
        return pd.Series({counted(words, "word"): count for words, count in counts.items()})
    names = dict(enumerate(targets.classes))
    return pd.Series(list(counts.values()), [names.get(number) or str(number) for number in counts], int)


def _counts(targets: Targets) -> pd.Series:
    """Returns how many samples each class or label has. Floats are counted in ten bins."""
    if targets.kind == "float":
        counts, edges = np.histogram(magnitudes(targets.values))
        return pd.Series(counts, [f"{low:.3g} to {high:.3g}" for low, high in pairwise(edges)])
    if targets.kind == "multilabel":
        return pd.Series(targets.values.sum(axis=0).astype(int), targets.classes)
    return pd.Series(
        np.bincount(targets.values[targets.values >= 0], minlength=len(targets.classes)), targets.classes
    )


def survey(samples: Samples, most: int, watcher: Watcher = lambda progress: None) -> Survey:
    """Decodes at most `most` images. Counts all labels, but annotations only in those images."""
    chosen = spread(len(samples), check_int("max_images", most, 1))
    tasks = [chosen[span] for span in spans(len(chosen), 64)]
    found: list[_Seen | str] = []
    for part in ordered_map(partial(_look, samples), tasks, min(usable_cores(), len(tasks))):
        found += part
        watcher(Progress(len(found), len(chosen), "decoding"))
    samples.close()
    targets, seen = samples.targets, [one for one in found if isinstance(one, _Seen)]
    sizes = Counter(one.size for one in seen)
    return Survey(
        _annotated_counts(targets, seen) if targets.annotations else _counts(targets),
        pd.DataFrame([(*size, count) for size, count in sizes.items()], columns=["width", "height", "count"]),
        [one for one in found if isinstance(one, str)],
        len(chosen),
        len(samples),
        str(targets),
        "lengths of caption" if targets.kind == "text" else "classes",
    )


def _evaluated(plan: Plan, index: int) -> np.ndarray:
    with plan.open() as loader:
        loader.order.restrict(np.array([index]))
        images, targets = next(iter(loader))[:2]
        if loader.settings.paired:
            return overlay(as_levels(images[0]), targets[0], loader.classes)
        return np.array(images[0].cpu().permute(1, 2, 0).numpy())


def _by_torchvision(plan: Plan, samples: Samples, index: int) -> np.ndarray:
    settings = plan.with_samples(samples).settings
    if not settings.paired:
        return to_array(settings.transform(samples.image(index)))
    image, target = AnnotatedBatches(samples, settings).sample(index, seed=0)
    return overlay(as_levels(image), target, samples.classes)


def through_each_backend(
    source: Source, backend: Any, image: int, **options: Any
) -> dict[str, np.ndarray | str]:
    """Returns one image as each case evaluates it, or why it cannot. The first entry is torchvision's.

    Only a few images are converted, so this is quick on any dataset.
    """
    options |= {"dtype": "uint8", "workers": 1, "shuffle": False}
    expanded = [case for case in expand(source, backend, options, baseline=False) if case.plan]
    cases = [replace(case, plan=case.plan.with_settings(augment=False)) for case in expanded if case.plan]
    first = cases[0].plan
    assert first is not None
    with closing(first.source()) as whole:
        if not whole.are_pictures:
            raise no_pictures(whole, "this view")
        shown = spread(len(whole), SHOWN_IMAGES)
        image = check_int("image", image, 0, len(shown) - 1)
        pictures: dict[str, np.ndarray | str] = {
            "torchvision": _by_torchvision(first, whole, int(shown[image]))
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
