"""A run's cases as typed values. docs/results.md describes each field, as a file holds it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from enum import StrEnum
from typing import Any

Json = Any
BASELINE = ("pytorch", "textbook")  # backend and variant
WARM_DISK_SHARE = 0.02  # the most of its bytes that a timing with a warm cache may get from the disk
_PENDING_REASON = "the run ended before this case was timed"


class Status(StrEnum):
    OK = "ok"
    FAILED = "failed"
    SKIPPED = "skipped"
    PENDING = "pending"  # not timed yet. Files and tables show it as skipped


def _from_json(kind: Any, stored: Mapping[str, Json]) -> Any:
    """Keys that this release does not know are left out."""
    known = {field.name for field in fields(kind)}
    return kind(**{name: value for name, value in stored.items() if name in known})


@dataclass(frozen=True)
class Repeat:
    """One timed window, or several blocks that count as one."""

    images: int
    elapsed_s: float
    waits_s: list[float]  # one per timed batch
    first_batch_s: float
    peak_memory_bytes: int
    warmup_batches: int = 0
    cpu_s: float | None = None
    other_cpu_s: float | None = None  # what other processes took from the same cores meanwhile
    read_bytes: float | None = None
    cut_short: bool = False  # an iterator ran out before the time was up
    step_s: float | None = None  # the part of `elapsed_s` that a training step took
    storage_bytes: float | None = None  # what came from the disk
    pid: int | None = None
    setup_s: float | None = None
    decoded: Mapping[str, int] = field(default_factory=dict)
    ranks: Sequence[Mapping[str, float]] = ()  # each one's `images` and `elapsed_s`
    restart_s: float = 0.0  # the part of `elapsed_s` that was added as its share of an epoch's start
    blocks: Sequence[Sequence[float]] = ()  # its parts: the round of each, its images and its seconds
    # From remote storage, where the rest is about later epochs.
    requests: int | None = None
    remote_bytes: int | None = None
    first_epoch: Mapping[str, float] | None = None  # `images`, `elapsed_s`, `requests` and `remote_bytes`

    @property
    def images_per_s(self) -> float:
        return self.images / self.elapsed_s

    def joined(self, later: "Repeat") -> "Repeat":
        summed = ["images", "elapsed_s", "waits_s", "restart_s", "blocks"]
        summed += ["cpu_s", "read_bytes", "storage_bytes"]
        return replace(
            self,
            peak_memory_bytes=max(self.peak_memory_bytes, later.peak_memory_bytes),
            **{name: getattr(self, name) + getattr(later, name) for name in summed},
        )


@dataclass(frozen=True)
class Verification:
    """Pixel errors are distances from torchvision's evaluation, out of 255."""

    problems: tuple[str, ...] = ()
    samples_compared: int = 0
    whole_epoch_counted: bool = False
    pixel_error: float | None = None  # mean over images
    pixel_error_worst: float | None = None  # the worst image's mean
    shuffle_quality: float | None = None  # labels per batch, relative to a true shuffle
    training_checked: bool = False  # whether probe images showed the augmentation to be right
    loses: Sequence[str] | None = None  # what a copy lacks of the source's pixels
    caveats: Sequence[str] = ()  # the promises that its library cannot keep
    agreement: float | None = None  # the share of images on which a judge answers as on the originals


@dataclass(frozen=True)
class Method:
    repeats: int
    seconds: float
    timeout_s: float
    verified_samples: int


@dataclass(frozen=True)
class DatasetRecord:
    name: str | None = None
    fingerprint: str | None = None
    samples: int | None = None
    classes: int | None = None
    disk_bytes: int | None = None
    remote: bool = False


@dataclass(frozen=True)
class StepRecord:
    name: str
    emulated: bool


@dataclass(frozen=True)
class Workload:
    """What must agree for two cases to do the same work. Only those are ranked, divided or compared."""

    data: tuple[str | None, int | None]
    split: str | None
    recipe: str
    transforms: tuple[str | None, ...]
    own_code: str  # tells apart what has one name and does different things
    selection: str
    batch_size: int | None
    dtype: str | None
    device: str | None
    shuffle: bool | None
    drop_last: bool | None
    channels_last: bool | None
    copy: bool | None
    cache: str
    step: StepRecord | None
    ranks: int
    remote: bool

    def differences(self, other: "Workload") -> list[str]:
        return [name for name, value in vars(self).items() if value != getattr(other, name)]


@dataclass(frozen=True)
class CaseResult:
    """A case, as far as it has got."""

    backend: str
    options: Mapping[str, Json]
    status: Status = Status.PENDING
    reason: str = _PENDING_REASON
    repeats: tuple[Repeat, ...] = ()
    cache: str = "warm"
    step: StepRecord | None = None
    ranks: int = 1
    dataset: DatasetRecord = DatasetRecord()
    settings: Mapping[str, Json] = field(default_factory=dict)
    cores: int | None = None
    samples_used: int | None = None  # if it was measured on a part of the dataset
    reads: str = ""
    fit: str | None = None  # of a copy that was resized
    format: str | None = None
    disk_bytes: int | None = None
    convert_s: float | None = None
    index_s: float | None = None
    index_bytes: int | None = None
    conversion_reused: bool | None = None
    verification: Verification = Verification()
    samples_file: str | None = None

    @property
    def alive(self) -> bool:
        return self.status in (Status.OK, Status.PENDING)

    @property
    def workers(self) -> int | None:
        return self.settings.get("workers")

    @property
    def is_baseline(self) -> bool:
        return (self.backend, self.options.get("variant")) == BASELINE

    @property
    def samples(self) -> int | None:
        return self.samples_used or self.dataset.samples

    @property
    def gives_original_pixels(self) -> bool:
        loses = self.verification.loses
        return not self.convert_s or self.format == "files" if loses is None else not loses

    @property
    def rates_by_round(self) -> tuple[float, ...]:
        """The rate in each round, or NaN for one that it sat out.

        A repeat without blocks is its own round.
        """
        blocks = [
            block
            for number, r in enumerate(self.repeats)
            for block in r.blocks or [(number, r.images, r.elapsed_s)]
        ]
        rates = {int(number): images / seconds for number, images, seconds in blocks}
        return tuple(rates.get(number, math.nan) for number in range(max(rates, default=-1) + 1))

    @property
    def workload(self) -> Workload:
        recipe = self.settings.get("recipe") or {}
        own: dict[str, Any] = {
            "remote": self.dataset.remote,
            "data": (self.dataset.fingerprint, self.dataset.samples),
            # Without the steps that are off, which a run from before they existed does not mention.
            "recipe": json.dumps({name: value for name, value in recipe.items() if value}, sort_keys=True),
            "transforms": tuple(self.options.get(hook) for hook in ("transform", "batch_transform")),
            **{
                name: json.dumps(self.settings.get(name), sort_keys=True)
                for name in ("own_code", "selection")
            },
            **{name: getattr(self, name) for name in ("cache", "step", "ranks")},
        }
        return _from_json(
            Workload, {**dict.fromkeys(f.name for f in fields(Workload)), **self.settings, **own}
        )

    def to_json(self) -> dict[str, Json]:
        """Returns the case as JSON, without the fields that it has not got to."""
        always = ("backend", "options", "status", "reason", "repeats", "cache", "step", "ranks", "fit")
        blank = CaseResult("", {})
        stored = {
            name: value
            for name, value in asdict(self).items()
            if name in always or getattr(self, name) != getattr(blank, name)
        }
        return stored | ({"status": Status.SKIPPED, "pending": True} if self.status is Status.PENDING else {})

    @classmethod
    def from_json(cls, stored: Mapping[str, Json]) -> "CaseResult":
        parts = {"dataset": DatasetRecord, "step": StepRecord, "verification": Verification}
        typed = {name: _from_json(kind, stored[name]) for name, kind in parts.items() if stored.get(name)}
        typed["repeats"] = tuple(_from_json(Repeat, repeat) for repeat in stored.get("repeats", ()))
        typed["status"] = Status.PENDING if stored.get("pending") else Status(stored["status"])
        case = _from_json(cls, {**stored, **typed})
        return case if "fit" in stored else replace(case, fit=_fit_in_first_release(case))


def _fit_in_first_release(case: CaseResult) -> str | None:
    """Returns a copy's `fit`.

    Version 0.1.0 did not store it, and capped a beton's long side where the recipe has a random crop.
    """
    crops_at_random = (case.settings.get("recipe") or {}).get("scale")
    if not case.convert_s or case.format == "files" or not case.reads[:1].isdigit():
        return None
    return case.options.get("fit") or (
        "crop" if case.format == "hdf5" else "long" if crops_at_random else "short"
    )
