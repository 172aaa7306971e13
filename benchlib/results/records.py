"""A run's cases as typed values. results/README.md describes each field, as a file holds it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from enum import StrEnum
from typing import Any

Json = Any
BASELINE = ("pytorch", "textbook")  # backend and variant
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
    """One timed window."""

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
    storage_bytes: float | None = None  # what came from the disk, with a cold cache
    pid: int | None = None
    setup_s: float | None = None
    decoded: Mapping[str, int] = field(default_factory=dict)
    ranks: Sequence[Mapping[str, float]] = ()  # each one's `images` and `elapsed_s`

    @property
    def images_per_s(self) -> float:
        return self.images / self.elapsed_s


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
    reads: str = ""
    format: str | None = None
    disk_bytes: int | None = None
    convert_s: float | None = None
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
    def workload(self) -> Workload:
        recipe = self.settings.get("recipe") or {}
        own: dict[str, Any] = {
            "data": (self.dataset.fingerprint, self.dataset.samples),
            # Without the steps that are off, which a run from before they existed does not mention.
            "recipe": json.dumps({name: value for name, value in recipe.items() if value}, sort_keys=True),
            "transforms": tuple(self.options.get(hook) for hook in ("transform", "batch_transform")),
            **{name: getattr(self, name) for name in ("cache", "step", "ranks")},
        }
        return _from_json(
            Workload, {**dict.fromkeys(f.name for f in fields(Workload)), **self.settings, **own}
        )

    def to_json(self) -> dict[str, Json]:
        """Without what it has not got to."""
        always, blank = (
            ("backend", "options", "status", "reason", "repeats", "cache", "step", "ranks"),
            CaseResult("", {}),
        )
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
        return _from_json(cls, {**stored, **typed})
