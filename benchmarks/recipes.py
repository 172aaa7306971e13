"""Published recipes: `native` and DALI against a persistent DataLoader with the same transform."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from timm.data import create_transform
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import InterpolationMode, v2

import benchlib
from benchlib import Recipe
from benchlib.base.errors import Unavailable
from benchlib.bench.resources import Resources
from benchlib.data.formats.source import open_source
from benchmarks.rounds import arguments, compare, in_rounds

FINISH = [transforms.ToTensor(), transforms.Normalize(Recipe.mean, Recipe.std)]


def _view(size: int, jitter: Sequence[float], blur: tuple[int, float], *more: Any, **crop: Any) -> Any:
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(size, **crop),
            transforms.RandomHorizontalFlip(),
            transforms.RandomApply([transforms.ColorJitter(*jitter)], 0.8),
            transforms.RandomGrayscale(0.2),
            transforms.RandomApply([transforms.GaussianBlur(blur[0])], blur[1]),
            *more,
            *FINISH,
        ]
    )


def _dino(size: int, scale: tuple[float, float], blur: float, *more: Any) -> Any:
    crop = {"scale": scale, "interpolation": InterpolationMode.BICUBIC}
    return _view(size, (0.4, 0.4, 0.2, 0.1), (13, blur), *more, **crop)


def _timm(magnitude: int, **more: Any) -> Any:
    policy = f"rand-m{magnitude}-mstd0.5-inc1"
    return create_transform(224, True, auto_augment=policy, interpolation="bicubic", **more)


def _after_crop(size: int, *more: Any) -> Any:
    return transforms.Compose([transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip(), *more])


# For each: its transform or one for each view, and MixUp's alpha where batches are mixed.
WORKLOADS: dict[str, tuple[Any, float]] = {
    "imagenet": (_after_crop(224, *FINISH), 0),
    "torchvision-v2": (
        _after_crop(
            176,
            transforms.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR),
            *FINISH,
            transforms.RandomErasing(0.1),
        ),
        0.2,
    ),
    "timm-a2": (_timm(7), 0.1),
    "deit": (_timm(9, re_prob=0.25, re_mode="pixel"), 0.8),
    "simclr": ([_view(224, (0.8, 0.8, 0.8, 0.2), (23, 0.5))] * 2, 0),
    "simclr without hue": ([_view(224, (0.8, 0.8, 0.8, 0), (23, 0.5))] * 2, 0),
    "dino": (
        [
            _dino(224, (0.4, 1), 1),
            _dino(224, (0.4, 1), 0.1, transforms.RandomSolarize(128, 0.2)),
            *[_dino(96, (0.05, 0.4), 0.5)] * 8,
        ],
        0,
    ),
    "a lambda after the crop": (_after_crop(224, transforms.Lambda(lambda picture: picture), *FINISH), 0),
}


def _each(views: Sequence[Callable[[Any], Any]], picture: Any) -> list[Any]:
    return [view(picture) for view in views]


def _mixed(mixing: Callable[..., Any], items: list[Any]) -> Any:
    return mixing(*default_collate(items))


def _loaders(root: str, name: str, workers: int, stack: ExitStack) -> dict[str, Iterable[Any]]:
    transform, alpha = WORKLOADS[name]
    several = isinstance(transform, list)
    dataset = ImageFolder(root, partial(_each, transform) if several else transform)
    collate: Any = None
    if alpha:
        classes = len(dataset.classes)
        either = [v2.MixUp(alpha=alpha, num_classes=classes), v2.CutMix(num_classes=classes)]
        collate = partial(_mixed, v2.RandomChoice(either))
    theirs = DataLoader(dataset, 64, True, num_workers=workers, persistent_workers=True, collate_fn=collate)
    loaders: dict[str, Iterable[Any]] = {"DataLoader": theirs}
    for backend in ("native", "dali-cpu"):
        recipe = (
            Recipe.from_transform(transform) if several else Recipe(mixup=alpha, cutmix=float(bool(alpha)))
        )
        try:
            loader = benchlib.load(
                root if several else dataset,
                backend=backend,
                recipe=recipe,
                shuffle=True,
                workers=workers,
                persistent_workers=True,
            )
            loaders[backend] = stack.enter_context(loader)
            loader.build_index()  # or the rates would depend on what an earlier run left in the cache
        except Unavailable as reason:
            print(f"  {reason}")
    return loaders


def _rate(loader: Iterable[Any], seconds: float, round: int) -> float:
    rate = benchlib.measure(loader, repeats=1, seconds=seconds)["images_per_s"].item()
    Resources().wait_until_idle()
    return rate


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments(__doc__, rounds=5)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args(argv)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # idle threads would spin, and slow the DataLoader's workers
    root = str(open_source(args.source, "train").path)
    for name in args.only:
        print(name, flush=True)
        with ExitStack() as stack:
            loaders = _loaders(root, name, args.workers, stack)
            timers = {backend: partial(_rate, loader, args.seconds) for backend, loader in loaders.items()}
            rates = in_rounds(timers, args.rounds)
        for other in rates.columns.drop("native"):
            print(f"  {compare(rates, 'native', other)}", flush=True)
    torch.set_num_threads(threads)


if __name__ == "__main__":
    main()
