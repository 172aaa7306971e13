"""Trains a small model on CIFAR-10 with one Compose, through a DataLoader and through `native`."""

import argparse
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import ttest_rel
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import benchlib

FINISH = [transforms.ToTensor(), transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))]
TRAINING = [
    transforms.RandomCrop(32, 4),
    transforms.RandomHorizontalFlip(),
    transforms.TrivialAugmentWide(),
    *FINISH,
    transforms.RandomErasing(0.1),
]
BATCH_SIZE = 64


def small_model() -> nn.Module:
    widths, layers = (3, 16, 32, 64), list[nn.Module]()
    for before, after in pairwise(widths):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * widths[-1], 10))


def accuracy(loader: Any, test: Sequence[Any], epochs: int, seed: int) -> float:
    torch.manual_seed(seed)
    model = small_model().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=epochs * len(loader))
    for _ in range(epochs):
        for images, labels in loader:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimiser.step()
            schedule.step()
    with torch.no_grad():
        right = [model.eval()(images).argmax(1) == labels for images, labels in test]
    return float(torch.cat(right).float().mean())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="has class folders of 32-px images in train/ and test/")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=8)
    args = parser.parse_args(argv)
    train = ImageFolder(args.root / "train", transforms.Compose(TRAINING))
    test = list(DataLoader(ImageFolder(args.root / "test", transforms.Compose(FINISH)), 500))
    print(f"{len(train):,} training images, and {sum(len(labels) for _, labels in test):,} to test on")
    found = np.zeros((args.seeds, 2))
    for seed in range(args.seeds):
        theirs = DataLoader(train, BATCH_SIZE, shuffle=True)
        with benchlib.load(train, batch_size=BATCH_SIZE, shuffle=True, workers=0, seed=seed) as ours:
            found[seed] = [100 * accuracy(loader, test, args.epochs, seed) for loader in (theirs, ours)]
        print(f"seed {seed}: {found[seed].round(1)}", flush=True)
    (usual, native), (low, high) = found.mean(0), ttest_rel(*found.T[::-1]).confidence_interval()
    print(
        f"DataLoader: {usual:.1f}% right; native: {native:.1f}%; "
        f"difference {native - usual:+.1f} points (95% interval {low:+.1f} to {high:+.1f})"
    )


if __name__ == "__main__":
    main()
