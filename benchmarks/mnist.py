"""Trains one small network on MNIST through every backend, and reports its accuracy."""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from benchlib.base.errors import Unavailable
from benchlib.loading.load import load
from benchlib.loading.loader import Loader
from benchlib.loading.registry import BACKENDS


def _accuracy(train: Loader, test: Loader, epochs: int, seed: int) -> float:
    torch.manual_seed(seed)
    layers = [
        nn.Conv2d(1, 8, 5, 2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 5, 2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(400, 10),
    ]
    network = nn.Sequential(*layers).to(train.device)
    optimiser = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=epochs * len(train))
    train.set_epoch(seed * epochs)
    for _ in range(epochs):
        for images, labels in train:
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(images), labels).backward()
            optimiser.step()
            schedule.step()
    with torch.no_grad():
        return (
            torch.cat([network(images).argmax(1) == labels for images, labels in test]).float().mean().item()
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="where MNIST is, or is to be downloaded")
    parser.add_argument("--test-only", action="store_true", help="train on four fifths of the test split")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    for backend in args.backends:
        options: dict[str, Any] = {"root": args.root, "backend": backend, "workers": 1}
        try:
            train = load("mnist", split="test" if args.test_only else "train", shuffle=True, **options)
        except Unavailable as error:
            print(f"{backend}: skipped. {error}")
            continue
        with train, load("mnist", split="test", **options) as test:
            if args.test_only:
                indices = np.arange(len(test.samples))
                train.order.restrict(indices[indices % 5 > 0])
                test.order.restrict(indices[::5])
            found = [_accuracy(train, test, args.epochs, seed) for seed in range(args.seeds)]
        print(f"{backend}: accuracy {np.mean(found):.2%} ({min(found):.2%} to {max(found):.2%})", flush=True)


if __name__ == "__main__":
    main()
