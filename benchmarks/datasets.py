"""Datasets as people write them, unchanged: `benchlib.load` against a persistent DataLoader over the same."""

import gc
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import albumentations as A
import cv2
import datasets
import pandas as pd
import psutil
import torch
from PIL import Image, ImageDraw
from timm.data import create_transform
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

import benchlib
from benchlib import Recipe
from benchlib.data.formats.source import open_source
from benchmarks.epochs import epoch_rate
from benchmarks.rounds import arguments, compare, in_rounds

BATCH_SIZE = 64
NORMALISE = Recipe.mean, Recipe.std


class Rows(Dataset):
    """A row of a DataFrame, its image through a transform, and a dict."""

    def __init__(self, frame: pd.DataFrame, transform: Callable[..., Any]) -> None:
        self.frame, self.transform = frame, transform

    def __len__(self) -> int:
        return len(self.frame)

    def image(self, index: int, path: str) -> Any:
        return self.transform(Image.open(path).convert("RGB"))

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.frame.iloc[index]
        return {"image": self.image(index, row["path"]), "label": torch.tensor(row["label"])}


class WithOpenCV(Rows):
    def image(self, index: int, path: str) -> Any:
        pixels: Any = cv2.imread(path)
        return self.transform(image=cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))["image"]


class WithTorchvisionIO(Rows):
    def image(self, index: int, path: str) -> Any:
        return self.transform(decode_image(path, "RGB"))


class Painted(Rows):
    def image(self, index: int, path: str) -> Any:
        picture = Image.open(path).convert("RGB")
        if index % 50 == 0:
            ImageDraw.Draw(picture).rectangle((10, 10, 60, 60), fill="red")
        return self.transform(picture)


class ByPath(Rows):
    def image(self, index: int, path: str) -> Any:
        return self.transform(path)


def crop_and_flip() -> Any:
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return transforms.Compose([*steps, transforms.Normalize(*NORMALISE)])


def on_tensors() -> Any:
    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    return v2.Compose([*steps, v2.Normalize(*NORMALISE)])


def pipeline(first: Any, *more: Any) -> Any:
    return A.Compose([first, A.HorizontalFlip(), *more, A.Normalize(), A.ToTensorV2()])


def heavier_steps() -> list[Any]:
    colours = A.OneOf([A.RandomBrightnessContrast(), A.HueSaturationValue()])
    return [A.Affine(scale=(0.9, 1.1), rotate=(-15, 15)), colours, A.CoarseDropout()]


def by_hand(picture: Image.Image) -> torch.Tensor:
    """Has nothing that could be compiled."""
    return transforms.functional.to_tensor(picture.resize((224, 224)))


def _transform_examples(transform: Callable[[Any], Any], examples: dict[str, Any]) -> dict[str, Any]:
    images = [transform(image.convert("RGB")) for image in examples["image"]]
    return {"image": images, "label": examples["label"]}


def from_hugging_face(frame: pd.DataFrame) -> Any:
    dataset = datasets.Dataset.from_dict({"image": frame["path"].tolist(), "label": frame["label"].tolist()})
    return dataset.cast_column("image", datasets.Image()).with_transform(
        partial(_transform_examples, crop_and_flip())
    )


WORKLOADS: dict[str, Callable[[pd.DataFrame], Any]] = {
    "pillow": lambda frame: Rows(frame, crop_and_flip()),
    "albumentations": lambda frame: WithOpenCV(frame, pipeline(A.RandomResizedCrop((224, 224)))),
    "albumentations, more steps": lambda frame: WithOpenCV(
        frame, pipeline(A.RandomResizedCrop((224, 224)), *heavier_steps())
    ),
    "albumentations, no crop": lambda frame: WithOpenCV(frame, pipeline(A.Resize(224, 224))),
    "torchvision.io": lambda frame: WithTorchvisionIO(frame, on_tensors()),
    "timm": lambda frame: Rows(frame, create_transform(224, True, auto_augment="rand-m9-mstd0.5-inc1")),
    "hugging face": from_hugging_face,
    "painted": lambda frame: Painted(frame, crop_and_flip()),
    "compile": lambda frame: Rows(frame, crop_and_flip()),
    "nothing to compile": lambda frame: Rows(frame, by_hand),
}


def _one_thread_for_opencv(worker: int) -> None:
    cv2.setNumThreads(0)


def _loaders(name: str, frame: pd.DataFrame, workers: int) -> dict[str, Callable[[], Iterable[Any]]]:
    dataset = WORKLOADS[name](frame)
    options: dict[str, Any] = {"batch_size": BATCH_SIZE, "shuffle": True, "num_workers": workers}
    options |= {"persistent_workers": True, "worker_init_fn": _one_thread_for_opencv}
    ours: Any = partial(benchlib.load, dataset, backend="native", **options)
    if name == "compile":
        ours = partial(DataLoader, ByPath(frame, benchlib.compile(dataset.transform)), **options)
    return {"benchlib": ours, "DataLoader": partial(DataLoader, dataset, **options)}


def _kilobytes(file: str, *fields: str) -> list[int]:
    lines = dict(line.split()[:2] for line in Path(file).read_text().splitlines())
    return [int(lines[f"{field}:"]) for field in fields]


def _peak_megabytes(open_loader: Callable[[], Iterable[Any]]) -> float:
    """Returns the most that this process and its workers hold in an epoch, with shared pages counted once.

    Shared memory is taken from the system's count, since a DataLoader's waiting batches are in no process.
    """
    gc.collect()
    me, peak, (shared_before,) = psutil.Process(), 0, _kilobytes("/proc/meminfo", "Shmem")
    for _ in open_loader():
        held = [
            _kilobytes(f"/proc/{one.pid}/smaps_rollup", "Pss", "Pss_Shmem") for one in (me, *me.children())
        ]
        shared = _kilobytes("/proc/meminfo", "Shmem")[0] - shared_before
        peak = max(peak, shared + sum(whole - of_shared for whole, of_shared in held))
    return peak / 1e3


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments(__doc__, rounds=5)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--memory", action="store_true", help="also measure each loader's memory")
    args = parser.parse_args(argv)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # idle threads would spin, and slow the workers
    frame = pd.DataFrame(
        ImageFolder(open_source(args.source, "train").path).samples, columns=["path", "label"]
    )
    for name in args.only:
        openers = _loaders(name, frame, args.workers)
        timers = {kind: partial(epoch_rate, open_loader(), "label") for kind, open_loader in openers.items()}
        for timer in timers.values():
            timer(0)  # the first epoch starts the workers, and fills the JPEG index
        print(f"{name}\n  {compare(in_rounds(timers, args.rounds), 'benchlib', 'DataLoader')}", flush=True)
        del timers, timer
        if args.memory:
            ours, theirs = map(_peak_megabytes, openers.values())
            print(f"  memory: {ours:,.0f} MB against {theirs:,.0f} MB, {ours / theirs:.2f}x", flush=True)
    torch.set_num_threads(threads)


if __name__ == "__main__":
    main()
